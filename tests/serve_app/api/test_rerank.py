"""The rerank dialects on a real fleet, with the real `cohere` package."""

import math

import cohere
import pytest
from cohere.errors import BadRequestError, NotFoundError

from serve_app.api.cohere import MAX_RANK_FIELDS
from serve_app.http.limits import MAX_DOCUMENTS
from tests.support.models import MINILM, fetch
from tests.support.tiny_rerankers import BERLIN, BERLIN_MARGINS, direct_cross_encoder

POPULATION, MUSEUMS = BERLIN_MARGINS
DOCUMENTS = [MUSEUMS, "Tea is a drink.", POPULATION]
LONG = "Berlin has many people. " * 200


def sigmoid(margin):
    return 1 / (1 + math.exp(-margin))


@pytest.fixture
def v1(fleet):
    return cohere.Client("unused", base_url=fleet.url)


@pytest.fixture
def v2(fleet):
    return cohere.ClientV2("unused", base_url=fleet.url)


@pytest.fixture(params=["v1", "v2"])
def client(request, v1, v2):
    return {"v1": v1, "v2": v2}[request.param]


def rerank(client, documents=DOCUMENTS, **options):
    return client.rerank(**{"model": "reranker", "query": BERLIN, "documents": documents} | options)


def test_without_top_n_all_documents_come_back_sorted(client):
    answer = rerank(client)
    assert [result.index for result in answer.results] == [2, 0, 1]
    scores = [result.relevance_score for result in answer.results[:2]]
    assert scores == pytest.approx([sigmoid(m) for m in BERLIN_MARGINS.values()], rel=1e-3)
    assert answer.id
    assert answer.meta.tokens.input_tokens == 34 + 18 + 15
    assert answer.meta.warnings is None


def test_top_n_gives_only_the_best_with_their_original_indexes(client):
    assert [result.index for result in rerank(client, top_n=1).results] == [2]
    assert len(rerank(client, top_n=99).results) == 3


def test_more_documents_than_one_batch_holds_are_all_answered(client):
    documents = [f"{n * 997} people live in {'old ' * (n % 7)}Berlin." for n in range(70)]
    results = rerank(client, documents).results
    margins = direct_cross_encoder(fetch(MINILM), [(BERLIN, each) for each in documents])
    scores = [result.relevance_score for result in results]
    assert sorted(result.index for result in results) == list(range(70))
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx([sigmoid(margins[r.index]) for r in results], abs=1e-5)


async def test_the_async_client_and_a_model_named_by_its_source(fleet):
    async with cohere.AsyncClientV2("unused", base_url=fleet.url) as client:
        answer = await rerank(client, model=MINILM)
    assert answer.results[0].index == 2


def test_object_documents_come_back_whole(v1):
    documents = [{"text": MUSEUMS, "url": "a"}, POPULATION]
    best, other = rerank(v1, documents, return_documents=True).results
    assert (best.document.text, other.document.text, other.document.url) == (
        POPULATION,
        MUSEUMS,
        "a",
    )
    assert rerank(v1, documents, return_documents=False).results[0].document is None


def test_rank_fields_choose_what_is_read(v1):
    documents = [{"title": POPULATION, "text": "Tea."}, {"title": "Tea.", "text": POPULATION}]
    assert rerank(v1, documents).results[0].index == 1
    assert rerank(v1, documents, rank_fields=["title"]).results[0].index == 0
    both = rerank(v1, documents[:1], rank_fields=["text", "title"]).results[0]
    joined = rerank(v1, [f"Tea.\n{POPULATION}"]).results[0]
    assert both.relevance_score == pytest.approx(joined.relevance_score)


def test_a_cut_document_is_reported(v2):
    answer = rerank(v2, [POPULATION, MUSEUMS], max_tokens_per_doc=10)
    cut = {r.index for r in answer.results if getattr(r, "document_truncated", False)}
    assert cut == {0}
    assert answer.meta.warnings == ["1 of 2 documents were truncated"]
    assert answer.meta.tokens.input_tokens == (10 + 10) + 18


def test_what_would_change_the_result_but_is_unsupported_is_refused(v1, v2):
    assert len(rerank(v1, max_chunks_per_doc=10).results) == 3
    with pytest.raises(BadRequestError, match="max_chunks_per_doc"):
        rerank(v1, [LONG], max_chunks_per_doc=10)
    with pytest.raises(BadRequestError, match="relevant_spans"):
        rerank(v2, relevant_spans={"mode": "enabled"})
    with pytest.raises(BadRequestError, match=r"documents\.1: has no `text`"):
        rerank(v1, [MUSEUMS, {"image": "aGk="}])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "rerank-v3.5"}, NotFoundError, "the models are: chat, reranker"),
        ({"model": "chat"}, BadRequestError, "/v1/chat/completions"),
        ({"documents": []}, BadRequestError, "documents"),
        ({"top_n": 0}, BadRequestError, "top_n"),
    ],
)
def test_the_sdk_raises_the_right_error(client, options, error, words):
    with pytest.raises(error) as raised:
        rerank(client, **options)
    assert words in raised.value.body["message"]


def test_jinas_form(fleet):
    body = {"query": BERLIN, "documents": [{"text": MUSEUMS}, POPULATION], "top_n": 1}
    answer = fleet.http.post("/v1/rerank", json=body).json()
    score = pytest.approx(sigmoid(8.6071), abs=1e-5)
    assert answer["results"] == [
        {"index": 1, "relevance_score": score, "document": {"text": POPULATION}}
    ]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("reranker", 34 + 18)
    assert "document" not in fleet.http.post("/v2/rerank", json=body).json()["results"][0]


@pytest.mark.parametrize(
    "names",
    [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")],
)
def test_vllm_score_keeps_the_input_order(fleet, names):
    body = dict(zip(names, [BERLIN, [MUSEUMS, POPULATION]], strict=True))
    answer = fleet.http.post("/v1/score", json=body).json()
    assert answer["data"] == [
        {"index": index, "object": "score", "score": pytest.approx(sigmoid(margin), rel=1e-3)}
        for index, margin in enumerate([-4.3201, 8.6071])
    ]
    assert (answer["object"], answer["usage"]["prompt_tokens"]) == ("list", 34 + 18)


def test_vllm_score_takes_a_query_for_each_document_and_gives_margins(fleet):
    pairs = [(BERLIN, POPULATION), ("What is tea?", "Tea is a drink.")]
    queries, documents = zip(*pairs, strict=True)
    body = {"queries": queries, "documents": documents, "use_activation": False}
    data = fleet.http.post("/v1/score", json=body | {"truncate_prompt_tokens": -1}).json()["data"]
    expected = direct_cross_encoder(fetch(MINILM), pairs)
    assert [each["score"] for each in data] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"queries": ["a", "b"]}, "queries"),
        ({"max_tokens_per_query": 5}, "max_tokens_per_query"),
        ({"truncate_prompt_tokens": 33}, "truncate_prompt_tokens"),
        ({"max_tokens_per_doc": 3, "truncation_side": "left"}, "truncation_side"),
    ],
)
def test_vllm_score_refuses_in_openais_envelope(fleet, options, field):
    response = fleet.http.post(
        "/v1/score", json={"queries": BERLIN, "documents": POPULATION} | options
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_vllms_fields_count_on_its_rerank_routes_too(fleet, path):
    def post(**options):
        return fleet.http.post(path, json={"query": BERLIN, "documents": [POPULATION]} | options)

    for raw in ({"use_activation": False}, {"raw_scores": True}):
        [result] = post(**raw, priority=1, max_tokens_per_doc=0).json()["results"]
        assert result["relevance_score"] == pytest.approx(8.6071, abs=1e-3)
    for field, value in [("truncate_prompt_tokens", 33), ("max_tokens_per_query", 5)]:
        refusal = post(**{field: value})
        assert refusal.is_client_error
        assert field in refusal.text
    assert "instruction" not in post().text
    answer = post(chat_template_kwargs={"instruction": "Find tea"}).json()
    assert "takes no instruction" in answer.get("meta", answer)["warnings"][0]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/v1/rerank", {"truncation": False}),
        ("/v1/rerank", {"return_embeddings": True}),
        ("/tei/rerank", {"instruction": "Find tea"}),
    ],
)
def test_a_field_that_cannot_be_applied_is_refused(fleet, path, options):
    body = {"query": BERLIN, "documents": [LONG], "texts": [LONG]}
    refusal = fleet.http.post(path, json=body | options)
    assert refusal.status_code == 400
    assert next(iter(options)) in refusal.text


@pytest.mark.parametrize("base", ["/tei", "/models/reranker/tei"])
def test_teis_form(fleet, base):
    body = {"query": BERLIN, "texts": [MUSEUMS, POPULATION], "truncate": False}
    assert fleet.http.post(f"{base}/rerank", json=body).json() == [
        {"index": 1, "score": pytest.approx(sigmoid(8.6071), rel=1e-3)},
        {"index": 0, "score": pytest.approx(sigmoid(-4.3201), rel=1e-3)},
    ]
    body |= {"raw_scores": True, "return_text": True, "truncation_direction": "Left"}
    best = fleet.http.post(f"{base}/rerank", json=body).json()[0]
    assert best == {"index": 1, "score": pytest.approx(8.6071, abs=1e-3), "text": POPULATION}


def test_tei_cuts_a_long_text_unless_told_otherwise(fleet):
    def post(**options):
        return fleet.http.post("/tei/rerank", json={"query": BERLIN, "texts": [LONG]} | options)

    assert post().json()[0]["document_truncated"] is True
    refusals = [post(truncate=False), post(truncation_direction="left"), post(texts=[])]
    assert [each.status_code for each in refusals] == [413, 400, 422]
    assert {each.json()["error_type"] for each in refusals} == {"validation"}
    assert "truncate" in refusals[0].json()["error"]


@pytest.mark.parametrize(
    ("path", "field", "limit", "item"),
    [
        ("/v2/rerank", "documents", MAX_DOCUMENTS, "a"),
        ("/v1/rerank", "rank_fields", MAX_RANK_FIELDS, "text"),
        ("/v1/score", "documents", MAX_DOCUMENTS, "a"),
        ("/tei/rerank", "texts", MAX_DOCUMENTS, "a"),
    ],
)
def test_a_list_at_its_limit_reaches_the_model_and_one_over_does_not(
    fleet, path, field, limit, item
):
    # The deadline passes at once, which spares the model the work.
    body = {"query": "q", "queries": "q", "documents": ["a"], "deadline_ms": 1e-6}
    assert fleet.http.post(path, json=body | {field: [item] * limit}).status_code == 504
    over = fleet.http.post(path, json=body | {field: [item] * (limit + 1)})
    assert over.status_code in (400, 422)
    assert field in over.text
    assert str(limit) in over.text
