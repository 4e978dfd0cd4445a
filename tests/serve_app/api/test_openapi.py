"""The OpenAPI document: its examples work, and no request made from it gets a 500."""

import pytest

# What lets a request run for long is cut down where it is valid, and left alone where it is not.
SMALL = {"max_tokens": 2, "max_completion_tokens": 2, "max_length": 2, "n": 2}
SMALL["max_output_tokens"] = 2
MODEL_FOR = {"Chat": "chat", "Native GPT": "gpt", "Action": "action", "Fleet": "gpt"}
GENERATING = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
EXAMPLES_PER_ROUND = 20
MOST_ROUNDS = 20


@pytest.fixture(scope="module")
def document(fleet):
    return fleet.http.get("/openapi.json").json()


def examples(document, path):
    if "post" not in document["paths"][path] or "{" in path:
        return []
    content = document["paths"][path]["post"]["requestBody"]["content"]
    if "application/json" not in content:
        return []
    body = content["application/json"]["schema"]
    return document["components"]["schemas"][body["$ref"].rpartition("/")[2]].get("examples", [])


def test_the_documents_examples_work(fleet, document):
    tried = []
    for path in document["paths"]:
        for example in examples(document, path):
            assert fleet.http.post(path, json=example | SMALL).status_code == 200, path
            tried.append(path)
    assert {"/chat", "/generate", "/query", "/rerank", *GENERATING, "/v1/embeddings"} <= set(tried)
    assert "openapi.json" in fleet.http.get("/docs").text


def test_the_document_has_each_dialects_error_statuses(document):
    def statuses(path):
        return document["paths"][path]["post"]["responses"].keys()

    assert {"400", "404", "422", "429", "503"} <= statuses("/models/{name}/chat")
    assert "429" in statuses("/v1/completions") and "422" not in statuses("/v1/completions")
    assert "429" not in statuses("/query")


def shorten(body):
    for name, small in SMALL.items():
        value = body.get(name)
        if value is None or (isinstance(value, int | float) and value > small):
            body[name] = small


@pytest.mark.slow
def test_schemathesis_finds_no_500(fleet, document):
    import schemathesis
    from hypothesis import HealthCheck, Phase, given, seed, settings, strategies

    outcomes = set()

    def fuzz(operation, round_seed):
        @seed(round_seed)
        @settings(
            max_examples=EXAMPLES_PER_ROUND,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            strategies.one_of(map(operation.as_strategy, schemathesis.GenerationMode)),
            strategies.sampled_from([True, True, True, False]),
            strategies.sampled_from([{}, *examples(document, operation.path)]),
        )
        def send(case, reach_a_model, example):
            if isinstance(case.body, dict):
                case.body |= example  # random options reach a model only beside a valid prompt
                shorten(case.body)
                if reach_a_model:  # a random name or deadline ends a request at the door
                    case.body.pop("deadline_ms", None)
                    case.body.pop("model", None)
            if reach_a_model and "name" in (case.path_parameters or {}):
                scorer = "embedder" if "embed" in operation.path else "reranker"
                if operation.path.endswith(("/classify", "/predict")):
                    scorer = "classifier"
                case.path_parameters["name"] = MODEL_FOR.get(operation.tags[0], scorer)
            response = case.call(base_url=fleet.url, timeout=300, allow_redirects=False)
            assert response.status_code < 500 or response.status_code == 504, case.body
            # Streams and /query report a failure under the status 200.
            assert b"internal error" not in response.content, case.body
            outcomes.add((operation.path, response.status_code))

        send()

    for result in schemathesis.openapi.from_dict(document).get_all_operations():
        operation = result.ok()
        is_central = operation.path in (*GENERATING, "/v1/completions", "/v1/embeddings")
        wanted = {(operation.path, 200), (operation.path, 400)} if is_central else set()
        # A seed does not fix the cases: Hypothesis also draws constants from the imported code.
        for round_seed in range(MOST_ROUNDS):
            fuzz(operation, round_seed)
            if wanted <= outcomes:
                break
        assert wanted <= outcomes
