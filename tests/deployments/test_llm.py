"""SmolLM2-135M through the in-process API, against plain transformers."""

import json

import pytest

from deployments import LLM
from deployments.errors import InvalidRequest, LoadError
from tests.support.models import (
    SMOL,
    hub_tokenizer,
    plain_greedy,
    plain_model,
    save_tiny_chat_model,
)

TOKENS = 10
PROMPTS = [f"Say something about {'very ' * (i * i // 4)}{i} cats." for i in range(16)]


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL, device="cpu", max_context=1024) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected():
    model, tokenizer = plain_model(SMOL), hub_tokenizer(SMOL)

    def greedy(prompt, count=TOKENS):
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return plain_greedy(model, ids, count)

    return greedy


@pytest.mark.slow
def test_greedy_equals_transformers_in_a_mixed_batch_of_16_and_alone(llm, expected):
    wanted = [expected(prompt) for prompt in PROMPTS]
    batch = llm.batch(PROMPTS, max_tokens=TOKENS, temperature=0)
    assert [each.tokens for each in batch] == wanted
    alone = llm.generate(PROMPTS[9], max_tokens=TOKENS, temperature=0)
    assert alone.text == hub_tokenizer(SMOL).decode(wanted[9], skip_special_tokens=True)


def test_a_reply_that_quotes_its_prompt_is_unchanged_by_drafting(llm, expected):
    sentence = "The old lighthouse keeper counted forty-one gulls on the northern rocks."
    prompt = f"Repeat this sentence exactly: {sentence}"
    reply = llm.generate(prompt, max_tokens=20, temperature=0)
    assert "keeper counted" in reply.text
    assert reply.tokens == expected(prompt, 20)


def test_stream_and_stats(llm):
    before = llm.get_performance_stats()
    settings = {"system_prompt": "Be brief.", "max_tokens": 6, "seed": 3}
    reply = llm.generate("Hi", **settings)
    assert "".join(llm.stream("Hi", **settings)) == reply.text
    assert (reply.engine, reply.generated_tokens) == ("transformers", len(reply.tokens))
    stats = llm.get_performance_stats()
    assert stats["total_requests"] == before["total_requests"] + 2
    assert stats["total_tokens"] == before["total_tokens"] + 2 * reply.generated_tokens
    assert (stats["model"], stats["quantization"]) == (SMOL, None)


def test_bad_arguments_are_named(llm):
    with pytest.raises(InvalidRequest, match="top_p"):
        llm.generate("Hi", top_p=0)
    with pytest.raises(InvalidRequest, match=r"\d{4} tokens.* 1024"):
        llm.generate("word " * 2000)


@pytest.mark.parametrize("backend", ["llama_cpp", "onnx"])
@pytest.mark.slow
def test_other_backends_give_the_same_greedy_tokens(tmp_path, backend):
    folder = save_tiny_chat_model(tmp_path / "model")
    with LLM(folder, device="cpu") as plain, LLM(folder, device="cpu", backend=backend) as other:
        replies = [each.generate("Hi", max_tokens=8, temperature=0) for each in (plain, other)]
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].engine == backend


def test_fallback_is_used_only_when_asked_for_and_says_why(tmp_path):
    folder = save_tiny_chat_model(tmp_path / "model")
    settings = {"device": "cpu", "backend": "onnx", "providers": ["NoSuchExecutionProvider"]}
    with pytest.raises(LoadError, match="NoSuchExecutionProvider"):
        LLM(folder, **settings)
    with LLM(folder, fallback=["transformers"], **settings) as llm:
        assert llm.generate("Hi", max_tokens=2).engine == "transformers"
        assert "NoSuchExecutionProvider" in llm.fallback_reason


def test_missing_weights_are_refused_and_never_made_up(tmp_path):
    folder = save_tiny_chat_model(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(LoadError, match=r"lacks 9 weights, such as model\.layers\.2"):
        LLM(folder, device="cpu")
