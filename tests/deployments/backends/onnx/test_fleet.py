"""Real weights on ONNX Runtime, through the ingress."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch import tensor
from torch.nn.functional import cross_entropy

from tests.support import tiny_embedders
from tests.support.fleet import running_fleet
from tests.support.models import SMOL, hub_tokenizer, plain_greedy, plain_logits, plain_model

pytestmark = pytest.mark.slow

QUESTIONS = ["What is the capital of France?", "Count to ten.", "Tell me about tea. " * 12]


@pytest.fixture(scope="module")
def onnx_fleet(exports):
    chat = {"kind": "chat", "source": SMOL, "backend": "onnx", "max_context": 1024}
    models = {
        "chat": chat,
        "int8": chat | {"quantization": "int8"},  # both want the same export, at the same time
        "embedder": {"kind": "embedding", "source": tiny_embedders.ALL_MINILM, "backend": "onnx"},
    }
    with running_fleet(models) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def plain():
    return plain_model(SMOL)


def test_greedy_text_equals_transformers(onnx_fleet, plain):
    assert onnx_fleet.http.get("/health").json()["models"]["chat"]["backend"] == "onnx"
    tokenizer = hub_tokenizer(SMOL)
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]

    def ask(messages):
        reply = onnx_fleet.openai.chat.completions.create(
            model="chat", messages=messages, max_tokens=24, temperature=0
        )
        return reply.choices[0].message.content.strip()

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(ask, conversations))
    for messages, answer in zip(conversations, answers, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = tokenizer.decode(plain_greedy(plain, prompt, 24), skip_special_tokens=True)
        assert answer == expected.strip()


def test_int8_costs_at_most_3_percent_in_perplexity(onnx_fleet, plain):
    text = " ".join((Path(__file__).parents[4] / "LICENSE").read_text().split())
    ids = hub_tokenizer(SMOL)(text).input_ids[:512]
    reply = onnx_fleet.openai.completions.create(
        model="int8", prompt=ids, max_tokens=0, echo=True, logprobs=0
    )
    loss = -sum(reply.choices[0].logprobs.token_logprobs[1:]) / (len(ids) - 1)
    plain_loss = cross_entropy(plain_logits(plain, ids)[:-1], tensor(ids[1:])).item()
    assert math.exp(loss - plain_loss) == pytest.approx(1, abs=0.03)


def test_vectors_equal_sentence_transformers(onnx_fleet):
    answer = onnx_fleet.openai.embeddings.create(model="embedder", input=tiny_embedders.TEXTS)
    expected = tiny_embedders.reference(tiny_embedders.ALL_MINILM).encode(tiny_embedders.TEXTS)
    tiny_embedders.assert_close([item.embedding for item in answer.data], expected)
