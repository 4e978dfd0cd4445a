"""Real vLLM inside Serve replicas, through the ingress. One fleet serves every test here."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
from pydantic import BaseModel, Field

from tests.support import quantized_checkpoints, tiny_embedders
from tests.support import tiny_rerankers as tiny
from tests.support.adapters import save_lora
from tests.support.fleet import running_fleet, wait_for
from tests.support.models import (
    MINILM,
    SMOL,
    fetch,
    hub_tokenizer,
    plain_greedy,
    plain_logits,
    plain_model,
)

pytestmark = pytest.mark.slow

PYTHON = Path(__file__).parents[4] / ".venv-vllm" / "bin" / "python"
QUESTIONS = ["What is the capital of France?", "Count to twenty.", "Hi", "Write 你好 and 🫖 twice."]
PROMPT = "The capital of France is"
NO_MARKUP = {"model": "chat", "prompt": PROMPT, "temperature": 0}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny.save_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def fleet(qwen3, loras, tmp_path_factory):
    if not (PYTHON.parents[1] / "stamp").exists():
        pytest.fail("These tests need real vLLM. Run tests/support/install_vllm.sh", pytrace=False)
    for source in (SMOL, MINILM, tiny_embedders.ALL_MINILM):
        fetch(source)
    # Of the quantised formats, the one that vLLM's CPU build runs without AVX-512.
    w8a8 = quantized_checkpoints.save_checkpoint("ct-w8a8", tmp_path_factory.mktemp("w8a8"))
    common = {"replicas": {"max": 1}, "engine_args": {"enforce_eager": True}}
    models = {
        "chat": {"kind": "chat", "source": SMOL, "backend": "vllm", "max_context": 2048} | common,
        "minilm": {"kind": "reranker", "source": MINILM} | common,  # `auto` finds vLLM
        "qwen3": {"kind": "reranker", "source": str(qwen3), "backend": "vllm"} | common,
        "labels": {"kind": "classifier", "source": MINILM, "backend": "vllm"} | common,
        "w8a8": {"kind": "chat", "source": str(w8a8), "backend": "vllm"} | common,
        "embedder": {"kind": "embedding", "source": tiny_embedders.ALL_MINILM, "backend": "vllm"}
        | common,
    }
    models["chat"] |= {"adapters": str(loras), "adapter_memory": "200MiB"}  # two slots
    with running_fleet(models, python=str(PYTHON)) as running:
        yield running
        processes = psutil.Process(running.process.pid).children(recursive=True)
    wait_for(lambda: not any(map(is_alive, processes)))


@pytest.fixture(scope="module")
def model():
    return plain_model(SMOL)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def engine_of(fleet, name):
    [pid] = fleet.pids(name)
    [engine] = [each for each in psutil.Process(pid).children() if "EngineCor" in each.name()]
    return engine


def margins(fleet, name, pairs, **options):
    body = {"pairs": [{"query": q, "document": d} for q, d in pairs], "return_margin": True}
    response = fleet.http.post(f"/models/{name}/score", json=body | options).raise_for_status()
    return [result["margin"] for result in response.json()["results"]]


def chat(fleet, text, **options):
    messages = [{"role": "user", "content": text}]
    return fleet.openai.chat.completions.create(model="chat", messages=messages, **options)


def complete(fleet, **options):
    return fleet.openai.completions.create(**NO_MARKUP | options)


def greedy_text(model, prompt_ids, max_tokens):
    ids = plain_greedy(model, prompt_ids, max_tokens)
    return hub_tokenizer(SMOL).decode(ids, skip_special_tokens=True)


def test_every_model_runs_on_vllm(fleet):
    models = fleet.http.get("/health").raise_for_status().json()["models"]
    assert {name: each["backend"] for name, each in models.items()} == dict.fromkeys(models, "vllm")
    assert all(is_alive(engine_of(fleet, name)) for name in ("chat", "minilm", "qwen3"))
    facts = fleet.http.get("/models/minilm/health").json()
    assert (facts["max_model_len"], facts["tensor_parallel_size"]) == (512, 1)


def test_adapters_equal_peft_in_one_batch_and_after_a_replacement(fleet, model, loras):
    prompt = hub_tokenizer(SMOL).encode(PROMPT)

    def greedy_logprobs(reference):
        logits = plain_logits(reference, prompt + plain_greedy(reference, prompt, 3))[-4:]
        return pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-3)

    def save(name, seed, **settings):
        return greedy_logprobs(save_lora(model, loras / name, seed, size=0.03, **settings))

    def ask(name):
        answer = complete(fleet, model=name, max_tokens=4, logprobs=0)
        return answer.choices[0].logprobs.token_logprobs

    patterns = {"rank_pattern": {"q_proj": 20}, "alpha_pattern": {"up_proj": 2}}
    expected = {"a": save("a", 0), "b": save("b", 1, use_rslora=True, **patterns)}
    expected["c"] = save("c", 2, target_modules=["v_proj"], lora_alpha=64)
    expected["chat"] = greedy_logprobs(model)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(ask, expected))
    assert found == list(expected.values()) and expected["chat"] not in found[:3]
    replaced = save("a", 3, lora_alpha=16)
    assert ask("a") == replaced and replaced != found[0]
    save("a-wide", 4, r=65, target_modules=["q_proj"])
    with pytest.raises(openai.BadRequestError, match="max_lora_rank"):
        ask("a-wide")


def test_minilm_gives_the_reference_margins(fleet):
    found = margins(fleet, "minilm", [(tiny.BERLIN, each) for each in tiny.BERLIN_MARGINS])
    assert found == pytest.approx(list(tiny.BERLIN_MARGINS.values()), abs=1e-3)


def test_a_classifier_gives_the_reference_logits_of_pairs(fleet):
    body = {"inputs": [[tiny.BERLIN, text] for text in tiny.BERLIN_MARGINS], "raw_scores": True}
    logits = [each["score"] for [each] in fleet.http.post("/predict", json=body).json()]
    assert logits == pytest.approx(list(tiny.BERLIN_MARGINS.values()), abs=1e-3)


def test_minilm_equals_transformers_over_many_batches_and_at_full_length(fleet):
    pairs = [*tiny.PAIRS * 8, (tiny.BERLIN, "Berlin has many people. " * 400)]
    expected = tiny.direct_cross_encoder(fetch(MINILM), pairs, truncation=True)
    assert margins(fleet, "minilm", pairs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("instruction", [None, "Find the city. " * 20])
def test_qwen3_equals_the_direct_computation(fleet, qwen3, instruction):
    expected = tiny.direct_qwen3(qwen3, tiny.PAIRS, instruction or tiny.QWEN3_INSTRUCTION)
    for _ in range(2):  # the second time, from the prefix cache
        found = margins(fleet, "qwen3", tiny.PAIRS, instruction=instruction)
        assert found == pytest.approx(expected, abs=1e-3)


def test_vectors_equal_sentence_transformers(fleet):
    answer = fleet.openai.embeddings.create(model="embedder", input=tiny_embedders.TEXTS)
    expected = tiny_embedders.reference(tiny_embedders.ALL_MINILM).encode(tiny_embedders.TEXTS)
    tiny_embedders.assert_close([item.embedding for item in answer.data], expected)


def test_greedy_chat_equals_transformers_in_a_batch_whole_and_streamed(fleet, model):
    def whole(text):
        return chat(fleet, text, temperature=0, max_tokens=24).choices[0].message.content

    def streamed(text):
        chunks = chat(fleet, text, temperature=0, max_tokens=24, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def plain(text):
        messages = [{"role": "user", "content": text}]
        prompt = hub_tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True)
        return greedy_text(model, prompt["input_ids"], 24)

    expected = [plain(text) for text in QUESTIONS]
    with ThreadPoolExecutor(8) as pool:
        wholes, streams = pool.map(whole, QUESTIONS), pool.map(streamed, QUESTIONS)
        assert list(wholes) == list(streams) == expected


def test_a_stop_string_ends_the_reply_and_frees_the_sequence(fleet):
    before = fleet.load("chat")["aborted"]
    chunks = list(complete(fleet, max_tokens=2000, stop=["ris. Pa"], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " Pa"
    assert chunks[-1].choices[0].finish_reason == "stop"
    wait_for(lambda: fleet.load("chat")["running"] == 0, 20)
    assert fleet.load("chat")["aborted"] == before


def test_hanging_up_aborts_the_sequence_in_vllm(fleet):
    before = fleet.load("chat")["aborted"]
    with complete(fleet, max_tokens=2000, stream=True, extra_body={"ignore_eos": True}) as chunks:
        next(chunks)
        wait_for(lambda: fleet.load("chat")["kv_used_tokens"] > 0)

    def freed():
        load = fleet.load("chat")
        return (load["aborted"], load["running"], load["kv_used_tokens"]) == (before + 1, 0, 0)

    wait_for(freed, 20)


def test_a_live_request_takes_the_place_of_background_ones_which_then_go_on(fleet):
    def text(**options):
        return complete(fleet, max_tokens=24, **options).choices[0].text

    expected, flex = text(), {"service_tier": "flex", "ignore_eos": True}
    slots = fleet.http.get("/plan").json()["models"]["chat"]["share"]["max_concurrency"]
    with complete(fleet, n=slots, max_tokens=2000, stream=True, extra_body=flex) as chunks:
        texts = [""] * slots

        def read_until(check):
            while not check():
                (choice,) = next(chunks).choices
                assert not choice.finish_reason
                texts[choice.index] += choice.text

        read_until(lambda: all(texts))
        assert text(timeout=120) == expected
        read_until(lambda: all(len(each) >= len(expected) for each in texts))
    assert all(each.startswith(expected) for each in texts)
    wait_for(lambda: fleet.load("chat")["running"] == 0, 20)


def test_a_deadline_ends_the_reply_and_frees_the_sequence(fleet):
    with pytest.raises(openai.APIStatusError) as raised:
        complete(fleet, max_tokens=2000, extra_body={"ignore_eos": True, "deadline_ms": 1000})
    assert raised.value.status_code == 504
    wait_for(lambda: fleet.load("chat")["running"] == 0, 20)


def test_a_repeated_prompt_reports_its_cached_tokens(fleet):
    usages = [complete(fleet, prompt="tea, " * 150, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 256]


def test_logprobs_of_the_prompt_and_the_reply_equal_transformers(fleet, model):
    found = complete(fleet, max_tokens=3, echo=True, logprobs=2).choices[0].logprobs
    ids = hub_tokenizer(SMOL).encode(PROMPT)
    ids += plain_greedy(model, ids, 3)
    rows = plain_logits(model, ids[:-1]).log_softmax(dim=-1)
    expected = [row[token].item() for row, token in zip(rows, ids[1:], strict=True)]
    assert found.token_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(rows.max(dim=-1).values.tolist(), abs=1e-3)


def test_a_quantised_checkpoint_gives_the_logprobs_of_the_tool_that_made_it(fleet):
    tokens, logits = quantized_checkpoints.expected("ct-w8a8")
    answer = complete(fleet, model="w8a8", prompt=tokens, max_tokens=1, echo=True, logprobs=1)
    expected = logits.log_softmax(dim=-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    found = answer.choices[0].logprobs.token_logprobs[1 : len(tokens)]
    assert found == pytest.approx(expected, abs=0.15)  # vLLM rounds the activations too


def test_sampling_follows_the_seed_and_the_bias(fleet):
    def text(**options):
        return complete(fleet, max_tokens=12, **options).choices[0].text

    first, again, other = (text(temperature=1.5, seed=seed) for seed in (-1, -1, 2))
    assert first == again != other
    assert text(logit_bias={hub_tokenizer(SMOL).encode(" tea")[0]: 100}) == " tea" * 12


def test_a_seeded_request_survives_a_split_prefill_and_draws_the_same_from_the_cache(fleet):
    options = {"prompt": "coffee, " * 300, "max_tokens": 8, "temperature": 2, "seed": 5}
    split, cached = (complete(fleet, **options) for _ in range(2))
    assert cached.usage.prompt_tokens_details.cached_tokens == 512
    assert split.choices[0].text == cached.choices[0].text


def test_min_tokens_and_stop_token_ids(fleet):
    [tea] = hub_tokenizer(SMOL).encode(" tea")
    extra = {"min_tokens": 3, "stop_token_ids": [tea]}
    answer = complete(fleet, max_tokens=9, logit_bias={tea: 100}, extra_body=extra)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (4, "stop")
    assert "tea" not in answer.choices[0].text


def test_a_schema_that_crashes_the_grammar_compiler_never_reaches_vllm(fleet):
    engine = engine_of(fleet, "chat")
    huge = {"type": "array", "items": {"type": "integer"}, "maxItems": 2**31 - 1}
    with pytest.raises(openai.BadRequestError, match="too large"):
        chat(fleet, "Hi", extra_body={"guided_json": huge})
    assert is_alive(engine)


class City(BaseModel):
    name: str = Field(max_length=20)
    is_capital: bool
    districts: int = Field(ge=1, le=99)


def test_structured_output(fleet):
    def parse(seed):
        messages = [{"role": "user", "content": "Describe a city."}]
        answer = fleet.openai.chat.completions.parse(
            model="chat", messages=messages, response_format=City, temperature=1, seed=seed
        )
        return answer.choices[0].message.parsed

    with ThreadPoolExecutor(4) as pool:
        assert all(isinstance(city, City) for city in pool.map(parse, range(4)))
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "tea"}}}
    with pytest.raises(openai.BadRequestError):
        chat(fleet, "Hi", response_format=impossible, stream=True)


def test_a_required_tool_call_is_enforced(fleet):
    tool = {
        "type": "function",
        "function": {"name": "city", "parameters": City.model_json_schema()},
    }
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    [call] = chat(fleet, "Describe Paris.", tools=[tool], **options).choices[0].message.tool_calls
    assert City(**json.loads(call.function.arguments)).name


def test_a_killed_replica_takes_its_engine_along_and_streams_resume(fleet, model):
    ids = hub_tokenizer(SMOL).encode(story := "Once upon a time, in a small village,")
    expected = greedy_text(model, ids, 100)
    engine = engine_of(fleet, "chat")
    digits = {"type": "string", "pattern": "^[0-9]{1000}$"}
    schema = {"type": "json_schema", "json_schema": {"name": "digits", "schema": digits}}
    constrained = chat(fleet, "Hi", response_format=schema, stream=True)
    next(chunk for chunk in constrained if chunk.choices[0].delta.content)
    plain = complete(fleet, prompt=story, max_tokens=100, stream=True)
    text = "".join(next(plain).choices[0].text for _ in range(3))

    engine.parent().kill()
    wait_for(lambda: not is_alive(engine), 20)
    assert text + "".join(chunk.choices[0].text for chunk in plain) == expected
    with pytest.raises(openai.APIError, match="cannot resume mid-grammar"):
        list(constrained)
    assert fleet.load("chat")["resumes"] == 2


def test_a_dead_engine_gets_its_replica_replaced(fleet, qwen3):
    before = fleet.pids("qwen3")
    engine_of(fleet, "qwen3").kill()
    wait_for(lambda: fleet.pids("qwen3") not in ([], before), 300)
    expected = tiny.direct_qwen3(qwen3, tiny.PAIRS)
    assert margins(fleet, "qwen3", tiny.PAIRS) == pytest.approx(expected, abs=1e-3)
