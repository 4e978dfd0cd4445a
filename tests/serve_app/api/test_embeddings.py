"""The embedding dialects on a real fleet, with each one's own client."""

import base64

import cohere
import numpy as np
import openai
import pytest
from cohere.errors import BadRequestError
from huggingface_hub import InferenceClient

from serve_app.api.embeddings import EmbeddingsBody
from serve_app.http.vectors import MAX_TEXTS
from tests.support.models import hub_tokenizer
from tests.support.tiny_embedders import ALL_MINILM, TEXTS, assert_close, reference

LONG = "Berlin has many people. " * 100 + "Tea is a drink."


@pytest.fixture(scope="module")
def expected():
    return reference(ALL_MINILM).encode([*TEXTS, LONG], batch_size=1)


@pytest.fixture
def create(fleet):
    def create(texts=TEXTS, **options):
        return fleet.openai.embeddings.create(**{"model": "embedder", "input": texts} | options)

    return create


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openai_vectors_equal_sentence_transformers(create, expected, options):
    answer = create(**options)
    assert_close([item.embedding for item in answer.data], expected[:-1])
    assert [item.index for item in answer.data] == list(range(len(TEXTS)))
    tokens = sum(map(len, hub_tokenizer(ALL_MINILM)(TEXTS).input_ids))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
    (one,) = create(TEXTS[0], model="text-embedding-3-small", dimensions=384, **options).data
    assert_close(one.embedding, expected[0])


def test_a_long_text_is_refused_unless_the_request_asks_for_truncation(create, expected):
    with pytest.raises(openai.BadRequestError, match="text 1 is over the limit of 256") as raised:
        create(["tea", LONG])
    assert raised.value.code == "context_length_exceeded"
    short, long = create(["tea", LONG], extra_body={"truncate_prompt_tokens": -1}).data
    assert (short.model_extra, long.model_extra) == ({}, {"truncated": True})
    assert_close(long.embedding, expected[-1])
    (tail,) = create(LONG, extra_body={"truncate_prompt_tokens": 7, "truncation_side": "left"}).data
    assert_close(tail.embedding, create("Tea is a drink.").data[0].embedding)


def test_other_servers_names_are_applied_and_hints_accepted(create, expected):
    def vector(text, **fields):
        return create(text, user="me", extra_body=fields | {"priority": 1}).data[0].embedding

    for cut in ({"truncate": True}, {"truncate": "END"}, {"truncation": True}):
        assert_close(vector(LONG, **cut), expected[-1])
    left = vector(LONG, truncate_prompt_tokens=-1, truncation_side="left")
    assert_close(vector(LONG, truncate="START"), left)
    for name in ("use_activation", "normalized"):
        assert np.linalg.norm(vector(TEXTS[0], **{name: False})) > 2
    assert_close(vector(TEXTS[0], task="retrieval.query", input_type="query"), expected[0])


@pytest.mark.parametrize(
    ("fields", "role"),
    [
        ({"input_type": "passage"}, "document"),
        ({"task": "retrieval.query"}, "query"),
        ({"task": "separation"}, "clustering"),
        ({"task": "text-matching"}, None),
    ],
)
def test_the_role_of_a_text(fields, role):
    assert EmbeddingsBody(input="tea", **fields).call().role == role


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [9906]}, "input", "check_embedding_ctx_length=False"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * (MAX_TEXTS + 1)}, "input", str(MAX_TEXTS)),
        ({"dimensions": 64}, "dimensions", "Matryoshka"),
        ({"output_dimension": 64}, "dimensions", "Matryoshka"),
        ({"output_dtype": "int8"}, "output_dtype", "float"),
        ({"embedding_type": "binary"}, "embedding_type", "float"),
        ({"return_multivector": True}, "return_multivector", "False"),
        ({"prompt_name": "query"}, "prompt_name", "it has none"),
        ({"model": "chat"}, "model", "/v1/chat/completions"),
    ],
)
def test_a_bad_request_names_its_parameter(fleet, body, param, words):
    response = fleet.http.post("/v1/embeddings", json={"input": "tea"} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_cohere(fleet, expected):
    client = cohere.ClientV2("unused", base_url=fleet.url)

    def embed(**options):
        return client.embed(model="embedder", input_type="search_document", **options)

    kinds = ["float", "base64", "binary", "ubinary"]
    answer = embed(texts=[TEXTS[0], LONG], embedding_types=kinds, truncate="END")
    found = answer.embeddings
    assert_close(found.float_, expected[[0, -1]])
    assert np.frombuffer(base64.b64decode(found.base64[0]), "<f4").tolist() == found.float_[0]
    assert np.unpackbits(np.uint8(found.ubinary[0])).tolist() == [x > 0 for x in found.float_[0]]
    assert [byte + 128 for byte in found.binary[0]] == found.ubinary[0]
    assert answer.meta.warnings == ["1 of 2 texts were truncated"]
    inputs = [{"content": [{"type": "text", "text": TEXTS[1]}]}]
    assert_close(embed(inputs=inputs).embeddings.float_, expected[1:2])
    for bad in (
        {"texts": [LONG]},
        {"images": ["x"]},
        {"texts": ["a"], "embedding_types": ["int8"]},
    ):
        with pytest.raises(BadRequestError):
            embed(**bad)


def test_text_embeddings_inference(fleet, expected):
    def post(**body):
        return fleet.http.post("/models/embedder/tei/embed", json=body)

    client = InferenceClient(f"{fleet.url}/tei", token="unused")
    assert_close(client.feature_extraction(LONG, truncate=True), expected[-1:])
    ids = hub_tokenizer(ALL_MINILM)(TEXTS[0]).input_ids
    assert_close(post(inputs=[ids, TEXTS[1]]).json(), expected[:2])
    (raw,) = post(inputs=ids, normalize=False).json()
    assert np.linalg.norm(raw) > 2
    refusal = post(inputs=LONG)
    assert (refusal.status_code, refusal.json()["error_type"]) == (413, "validation")

    info = fleet.http.get("/tei/info").json()
    assert (info["model_id"], info["max_input_length"]) == (ALL_MINILM, 256)
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert "reranker" in fleet.http.get("/models/reranker/tei/info").json()["model_type"]
