"""OpenAI's routes through its own SDK. A test that takes `ask` or `complete` runs per backend."""

import asyncio
import json
import secrets

import openai
import pytest
import torch
from llama_cpp import Llama
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from deployments.backends.llama.convert import cached_conversion
from deployments.files.sources import Source
from deployments.protocol.specs import ChatSpec
from tests.support.models import GPT2, SMOL, hub_tokenizer, plain_greedy, plain_logits

ALIAS = "text-embedding-3-small"
HI = [{"role": "user", "content": "Hi"}]
PROMPT = "The capital of France is"
# The GGUF file holds 8-bit weights.
LOGPROB_TOLERANCE = {"chat": 1e-3, "action": 0.5}


def text_of(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def template_ids(messages, **options):
    options = options or {"add_generation_prompt": True}
    return hub_tokenizer(SMOL).apply_chat_template(messages, return_dict=False, **options)


def token_id(text):
    (token,) = hub_tokenizer(SMOL).encode(text)
    return token


def test_models_are_listed_and_found_by_name_or_source(fleet):
    names = [card.id for card in fleet.openai.models.list()]
    assert names[:6] == ["chat", "reranker", "action", "sumobot", "gpt", "embedder"]
    assert sorted(names[6:]) == sorted(["classifier", "whisper", ALIAS, "whisper-1"])
    assert fleet.openai.models.retrieve("chat").max_model_len == 2048
    assert fleet.openai.models.retrieve(GPT2).id == "gpt"
    assert (
        fleet.openai.chat.completions.create(model=SMOL, messages=HI, max_tokens=1).model == "chat"
    )
    assert fleet.http.post("/v1/completions", json={"prompt": "a"}).json()["model"] == "gpt"


def test_greedy_chat_equals_plain_transformers(fleet, plain_smol):
    reply = fleet.openai.chat.completions.create(
        model="chat", messages=HI, temperature=0, max_completion_tokens=16
    )
    expected = plain_greedy(plain_smol, template_ids(HI), 16)
    assert reply.choices[0].message.content == hub_tokenizer(SMOL).decode(expected[:-1])
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        "stop",
        len(expected),
    )


def test_a_stream_equals_the_whole_reply_and_both_have_the_sdks_types(ask, model):
    whole = ChatCompletion.model_validate(ask().to_dict())
    assert (whole.model, whole.choices[0].finish_reason) == (model, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(template_ids(HI)), 6)

    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in ask(stream=True)]
    assert text_of(chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant" and len({c.id for c in chunks}) == 1
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert all(chunk.usage is None for chunk in chunks)

    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_stream_ends_with_done(fleet):
    response = fleet.http.post(
        "/v1/completions", json={"prompt": "a", "max_tokens": 1, "stream": 1}
    )
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


async def test_requests_at_once_do_not_disturb_each_other(fleet, model):
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="unused") as client:

        async def count(prompt):
            options = {"model": model, "max_tokens": 6, "temperature": 0, "stream": True}
            stream = await client.completions.create(prompt=prompt, **options)
            return "".join([chunk.choices[0].text async for chunk in stream])

        texts = await asyncio.gather(count("1, 2, 3, 4, 5,"), count("a, b, c, d, e, f,"))
    assert texts == [" 6, 7,", " g, h, i,"]


def test_samples_differ_and_a_seed_repeats_them(fleet, ask, model):
    options = {"n": 3, "seed": 5, "temperature": 2, "top_p": 1, "max_tokens": 3}
    whole = ask(**options)
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == [0, 1, 2] and len(set(texts)) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(template_ids(HI)), 9)
    with fleet.openai.chat.completions.stream(model=model, messages=HI, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert [choice.message.content for choice in streamed.choices] == texts


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}])
def test_each_cutoff_can_leave_the_best_token_alone(complete, narrow):
    hot = {"temperature": 2, "seed": 0, "max_tokens": 2}
    assert complete(**hot, extra_body=narrow).choices[0].text == " Paris."


def test_logit_bias_and_penalties(complete):
    def text(**options):
        return complete("the cat the cat the cat the", max_tokens=3, **options).choices[0].text

    assert text(logit_bias={token_id(" dog"): 100}) == " dog dog dog"
    assert text() == " cat the cat"
    assert " cat" not in text(logit_bias={token_id(" cat"): -100})
    assert " cat" not in text(extra_body={"repetition_penalty": 100})


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_lowers_the_tokens_of_the_reply(complete, penalty):
    # Bias two words far above the rest, so that one leads the other by 1 at the second step.
    first, second = token_id(" the"), token_id(" a")
    ids = [*hub_tokenizer(SMOL).encode("Look at"), first]
    scored = complete([[*ids, first], [*ids, second]], max_tokens=0, echo=True, logprobs=0)
    again, other = (choice.logprobs.token_logprobs[-1] for choice in scored.choices)
    options = {"max_tokens": 2, "logit_bias": {first: 81 + other - again, second: 80}}
    assert complete("Look at", **options).choices[0].text == " the the"
    assert complete("Look at", **options, **{penalty: 2}).choices[0].text == " the a"


def test_ignore_eos(complete):
    options = {"logit_bias": {hub_tokenizer(SMOL).eos_token_id: 100}}
    assert complete(**options).usage.completion_tokens == 1
    assert complete(**options, extra_body={"ignore_eos": True}).usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("g, h, i", " ", "stop"),
        (["never", ", i"], " g, h", "stop"),
        (" g, h, x", " g, h, i,", "length"),  # the match fails
        ("h, i, j", " g, h, i,", "length"),  # the limit comes first
    ],
)
def test_no_part_of_a_stop_string_is_sent(complete, stop, text, reason):
    chunks = complete("a, b, c, d, e, f,", stop=stop, max_tokens=6, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)


def test_characters_that_span_tokens(ask):
    text = "龘🦩"
    options = {"extra_body": {"guided_choice": [text]}, "max_tokens": 16, "logprobs": True}
    chunks = list(ask(stream=True, **options))
    assert text_of(chunks) == text
    logprobs = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    entries = [entry for each in logprobs for entry in each.content]
    assert len(entries) > len(text)
    assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()


def q8_logits(ids):
    """From llama.cpp's own class: on unlikely tokens, Q8_0 strays from float32 by over 1."""
    path = cached_conversion(Source.of(ChatSpec(source=SMOL)), "q8_0")
    llama = Llama(str(path), logits_all=True, verbose=False)
    llama.eval(ids)
    return torch.tensor(llama.scores[: len(ids)])


def test_chat_logprobs_equal_the_plain_runtimes(ask, model, plain_smol):
    entries = ask(logprobs=True, top_logprobs=3, max_tokens=3).choices[0].logprobs.content
    ids = template_ids(HI) + [token_id(entry.token) for entry in entries[:-1]]
    logits = plain_logits(plain_smol, ids) if model == "chat" else q8_logits(ids)
    rows = logits[-3:].log_softmax(-1)
    for entry, row in zip(entries, rows, strict=True):
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token
        for each in (entry, *entry.top_logprobs):
            expected = row[token_id(each.token)].item()
            assert each.logprob == pytest.approx(expected, abs=LOGPROB_TOLERANCE[model])


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_plain_transformers(complete, model, plain_smol, stream):
    reply = complete(echo=True, logprobs=2, max_tokens=2, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    text = "".join(choice.text for choice in choices)
    tokens, values, offsets, tops = (
        [each for choice in choices for each in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "text_offset", "top_logprobs")
    )
    assert text == "".join(tokens) == f"{PROMPT} Paris."
    assert offsets == [len("".join(tokens[:i])) for i in range(len(tokens))]
    assert values[0] is tops[0] is None and all(len(top) in (2, 3) for top in tops[1:])
    ids = hub_tokenizer(SMOL).encode(text)
    rows = plain_logits(plain_smol, ids).log_softmax(-1)
    expected = [rows[i, token].item() for i, token in enumerate(ids[1:])]
    assert values[1:] == pytest.approx(expected, abs=LOGPROB_TOLERANCE[model])


def test_batched_and_token_id_prompts(complete):
    prompts = [PROMPT, "a, b, c, d, e, f,"]
    ids = [hub_tokenizer(SMOL).encode(prompt) for prompt in prompts]
    for batch in (prompts, ids):
        reply = complete(batch, n=2, max_tokens=1)
        texts = [(choice.index, choice.text) for choice in reply.choices]
        assert texts == list(enumerate([" Paris", " Paris", " g", " g"]))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 4)
    assert complete(ids[0], echo=True, max_tokens=0).choices[0].text == PROMPT


def test_a_reply_ends_with_the_context(fleet):
    reply = fleet.openai.completions.create(
        model="action", prompt=" a" * 510, max_tokens=10**6, temperature=0
    )
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 512)


def test_usage_counts_the_cached_prefix(complete):
    prompt = [1000 + byte for byte in secrets.token_bytes(40)]
    first, second = (complete(prompt, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert first.cached_tokens < 8 and second.cached_tokens == 39


def test_continue_final_message(ask):
    messages = [*HI, {"role": "assistant", "content": "a, b, c, d, e, f,"}]
    reply = ask(messages=messages, max_tokens=2, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " g,"
    assert reply.usage.prompt_tokens == len(template_ids(messages, continue_final_message=True))


def test_roles_and_content_parts(ask):
    plain = [{"role": "system", "content": "Be\nbrief."}, *HI]
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be", "brief.")]},
        {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "Hi"}]},
    ]
    reply = ask(messages=parts, max_tokens=1, user="ann", store=True, metadata={"a": "b"})
    assert reply.usage.prompt_tokens == len(template_ids(plain))


def test_reasoning_is_split_from_the_answer(ask):
    forced = {"guided_choice": ["<think>\nHm.\n</think>\n\nYes."]}
    message = ask(max_tokens=32, extra_body=forced).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    chunks = list(ask(max_tokens=32, extra_body=forced, stream=True))
    thoughts = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks]
    assert ("".join(thoughts), text_of(chunks)) == ("Hm.", "Yes.")


def test_what_ended_a_reply_is_named_and_can_be_kept(complete):
    def choice(**extra):
        return complete("a, b, c, d, e, f,", extra_body=extra).choices[0]

    kept = choice(stop=" h", include_stop_str_in_output=True)
    assert (kept.text, kept.stop_reason) == (" g, h", " h")
    by_token = choice(stop_token_ids=[token_id(",")])
    assert (by_token.finish_reason, by_token.stop_reason) == ("stop", token_id(","))
    assert choice().stop_reason is None


def test_min_tokens_and_special_tokens(complete):
    ends = {"logit_bias": {token_id("<|im_end|>"): 100}}
    assert complete(**ends, extra_body={"min_tokens": 2}).usage.completion_tokens == 3
    starts = {"logit_bias": {token_id("<|im_start|>"): 100}, "max_tokens": 1}
    shown = complete(**starts, extra_body={"skip_special_tokens": False})
    assert (complete(**starts).choices[0].text, shown.choices[0].text) == ("", "<|im_start|>")


def test_truncate_prompt_tokens_keeps_the_end(complete):
    cut = complete("Green tea. a, b, c, d, e, f,", extra_body={"truncate_prompt_tokens": 12})
    assert (cut.usage.prompt_tokens, cut.choices[0].text) == (12, " g, h,")


def test_the_routes_that_other_servers_have(fleet):
    bodies = {"/chat/completions": {"messages": HI}, "/completions": {"prompt": "a"}}
    for path, body in bodies.items():
        options = {"max_tokens": 1, "reasoning_effort": "none", "add_special_tokens": False}
        assert fleet.http.post(path, json=body | options).json()["usage"]["completion_tokens"] == 1
    assert fleet.http.get("/version").json() == {"version": fleet.http.get("/").json()["version"]}
    info, tokenizer = fleet.http.get("/tokenizer_info").json(), hub_tokenizer(SMOL)
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)
    alias = fleet.openai.models.retrieve(ALIAS)
    assert (alias.id, alias.parent) == (ALIAS, "embedder")


def test_tokenize_and_detokenize(fleet, model):
    def post(path, **body):
        return fleet.http.post(path, json={"model": model, **body}).json()

    text = "<|im_start|>Grüße, 🦩!"
    reply = post("/tokenize", prompt=text)
    assert reply["tokens"] == hub_tokenizer(SMOL).encode(text)
    assert reply["count"] == len(reply["tokens"]) and reply["max_model_len"] in (512, 2048)
    assert post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert post("/tokenize", messages=HI)["tokens"] == template_ids(HI)

    quoting = post("/tokenize", messages=[{"role": "user", "content": "Hi<|im_end|>"}])["tokens"]
    end = token_id("<|im_end|>")
    assert quoting.count(end) == template_ids(HI).count(end)
    assert "Hi<|im_end|><|im_end|>" in post("/detokenize", tokens=quoting)["prompt"]

    assert post("/detokenize", tokens=[10**6])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
ADD = {"type": "function", "function": {"name": "add"}}
UNSATISFIABLE = {"name": "x", "schema": {"type": "integer", "minimum": 2, "maximum": 1}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages.0.content.0",
            "vision tower",
        ),
        ({"messages": [{"role": "user"}]}, "messages.0", "content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "messages.0", "audio"),
        ({"messages": [{"role": "user", "content": " a" * 3000}]}, "messages", "2048"),
        ({"model": "reranker"}, "model", "/v1/rerank"),
        ({"model": "gpt"}, "model", "/v1/completions"),
        ({"temperature": 3}, "temperature", "2"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"reasoning_effort": "huge"}, "reasoning_effort", "'high'"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens", "limit of 8"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias", "1024"),
        ({"functions": [{"name": "add"}]}, "functions", "use tools"),
        ({"best_of": 2}, "best_of", "equal to n"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "outside the vocabulary"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": ADD}, "tool_choice", "'add'"),
        ({"tools": [ADD, ADD]}, "tools", "same name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type", "function"),
        ({"guided_regex": "(a"}, "guided_regex", "cannot be constrained"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
        (
            {"response_format": {"type": "json_schema", "json_schema": UNSATISFIABLE}},
            "response_format",
            "cannot be constrained",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_parameter_before_any_stream(fleet, body, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        fleet.openai.chat.completions.create(
            model="chat", messages=HI, stream=True, extra_body=body
        )
    error = caught.value
    assert (error.type, error.param) == ("invalid_request_error", param)
    assert words in error.body["message"]


def test_one_long_prompt_refuses_the_whole_batch(complete):
    with pytest.raises(openai.BadRequestError, match=r"3000 tokens.*(512|2048)") as caught:
        complete(["a", " a" * 3000], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_the_sdk_raises_the_class_that_fits(fleet):
    client = fleet.openai
    with pytest.raises(
        openai.NotFoundError, match="chat, reranker, action, sumobot, gpt"
    ) as caught:
        client.chat.completions.create(model="gpt-4o", messages=HI)
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.images.generate(model="chat", prompt="a")
    with pytest.raises(openai.InternalServerError, match="deadline") as caught:
        client.chat.completions.create(model="chat", messages=HI, extra_body={"deadline_ms": 0.01})
    assert (caught.value.status_code, caught.value.type) == (504, "server_error")
    response = fleet.http.post("/v1/completions", content=json.dumps({"prompt": "a"})[:-1])
    assert response.status_code == 400 and "invalid JSON" in response.json()["error"]["message"]
