"""Scripted models in each reply format, through the `openai` package and the real application."""

import json
from dataclasses import replace

import pytest

from deployments.protocol import Conversation, Delta, GenerateRequest
from deployments.text.formats import FORMATS
from serve_app.http.output_parser import ReplyParser
from tests.support.reply_formats import CALLS, SAMPLES, TOOLS, published
from tests.support.scripted_models import save_scripted_model, serving_folder

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "When is high water?"}]
ASK = {"model": "chat", "messages": QUESTION, "temperature": 0, "max_tokens": 200}

# A format that only its maker's `response_template` describes.
MAKERS = replace(
    SAMPLES["hermes"],
    call="<run {{ f.name }}>{{ f.arguments | tojson }}</run>",
    first=f"<run get_tide>{json.dumps(CALLS[0][1])}</run>",
    second="<run get_time>{}</run>",
    between="",
    thought="<muse>%s</muse>",
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}
MAKERS_FILES = {"response_template": RESPONSE_TEMPLATE, "markers": ["<muse>", "</muse>", "</run>"]}


def calls_of(message):
    functions = [call.function for call in message.tool_calls or ()]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def last_prompt(client):
    model = client.text_model
    return model.detokenize(model.tokenize(client.requests[-1].prompt))


@pytest.mark.parametrize("name", [*SAMPLES, "response_template"])
async def test_a_call_and_the_turn_after_it(tmp_path, name):
    sample, files = (SAMPLES[name], {}) if name in SAMPLES else (MAKERS, MAKERS_FILES)
    why, calls = None if name == "functionary" else "Look it up.", CALLS[: 2 - (name == "harmony")]
    script = sample.thought % why + (sample.two_calls if len(calls) == 2 else sample.one_call)
    answer = sample.answer % "At noon."
    _, to_answer = save_scripted_model(tmp_path, sample.template, script, answer, **files)
    async with serving_folder(tmp_path) as client:
        assert client.text_model.reply_format == name
        whole = await client.chat.completions.create(**ASK, tools=TOOLS)
        async with client.chat.completions.stream(**ASK, tools=TOOLS) as stream:
            streamed = await stream.get_final_completion()
        for choice in (*whole.choices, *streamed.choices):
            message = choice.message
            assert (calls_of(message), choice.finish_reason) == (calls, "tool_calls")
            assert not message.content and getattr(message, "reasoning_content", None) == why

        message = whole.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "12"} for c in message.tool_calls
        ]
        second = ASK | {"messages": [*QUESTION, message.to_dict(), *results]}
        reply = await client.chat.completions.create(**second, tools=TOOLS, logit_bias=to_answer)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            "At noon.",
            "stop",
        )
        assert sample.first in last_prompt(client) and "tool:12" in last_prompt(client)

        # Another replica goes on from any token, and the client's parser notices nothing.
        request = GenerateRequest(Conversation(QUESTION, TOOLS), {"temperature": 0})
        ids = (await client.text_model.complete(request)).token_ids
        for cut in range(1, len(ids), 5):
            parser = ReplyParser(request.prompt)
            parser.feed(await start_of(client.text_model, request, ids[:cut]))
            rest = await client.text_model.complete(replace(request, resume_ids=ids[:cut]))
            parser.feed(replace(rest, opening=None))
            functions = [call["function"] for call in parser.calls]
            assert [(f["name"], json.loads(f["arguments"])) for f in functions] == calls


async def start_of(model, request, ids):
    """What a replica has sent when it is lost after `ids`."""
    job, opening, parser = model._prepare(request)
    delta = Delta(model._resumed_text(replace(job, resume_ids=ids)), opening=opening)
    return parser.with_events(delta) if parser else delta


@pytest.mark.parametrize("name", ["qwen_xml", "harmony", "gemma4", "lfm2"])
async def test_a_named_function_is_called_after_the_reasoning(tmp_path, name):
    # Two scripts, since the grammar may force its own tokens for the opener.
    opener, closer = FORMATS[name].thought
    _, bias = save_scripted_model(
        tmp_path, SAMPLES[name].template, opener, f" Look it up now{closer}"
    )
    choice = {"type": "function", "function": {"name": "get_tide"}}
    async with serving_folder(tmp_path) as client:
        reply = await client.chat.completions.create(
            **ASK, tools=TOOLS, tool_choice=choice, logit_bias=bias
        )
    message = reply.choices[0].message
    [(called, arguments)] = calls_of(message)
    assert (message.reasoning_content, called) == ("Look it up now", "get_tide")
    assert arguments["port"] in ("Dover", "Århus")


async def test_a_required_call_in_a_format_that_only_its_maker_describes(tmp_path):
    save_scripted_model(tmp_path, MAKERS.template, "At noon.", **MAKERS_FILES)
    options = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    async with serving_folder(tmp_path) as client:
        reply = await client.chat.completions.create(**ASK, **options)
        assert "You can call these functions" in last_prompt(client)
    assert calls_of(reply.choices[0].message) == CALLS[1:]


QWEN_CALL = "<tool_call>\n<function=get_tide>\n<parameter=port>\nDover\n</parameter>\n</function>\n"
HARMONY = SAMPLES["harmony"].thought % "Simple sum. " + SAMPLES["harmony"].answer % "Seven"


@pytest.mark.parametrize(
    ("file", "script", "options", "expected"),
    [
        (
            "Qwen3.5-4B",
            f"{QWEN_CALL}</tool_call>",
            {"tools": TOOLS, "reasoning_effort": "none"},
            (None, None, [("get_tide", {"port": "Dover"})]),
        ),
        ("openai-gpt-oss-120b", HARMONY, {}, ("Simple sum.", "Seven", [])),
        (
            "google-gemma-4-31B-it",
            "<|channel>thought\nSimple sum.<channel|>Seven",
            {"reasoning_effort": "high"},
            ("Simple sum.", "Seven", []),
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            "[THINK]Simple sum.[/THINK]Seven",
            {},
            ("Simple sum.", "Seven", []),
        ),
        (
            "Qwen-Qwen3-0.6B",
            "<think>Simple sum</think>Seven",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": {"const": 7}},
                }
            },
            ("Simple sum", "7", []),
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
async def test_published_templates(tmp_path, file, script, options, expected):
    save_scripted_model(tmp_path, published(file), script)
    async with serving_folder(tmp_path) as client:
        message = (await client.chat.completions.create(**ASK, **options)).choices[0].message
    reasoning = getattr(message, "reasoning_content", None)
    assert (reasoning, message.content, calls_of(message)) == expected


async def test_mistral_takes_back_the_call_id_that_it_was_given(tmp_path):
    script = '[TOOL_CALLS]get_tide[CALL_ID]a1b2c3d4e[ARGS]{"port": "Dover"}'
    template = published("Mistral-Small-3.2-24B-Instruct-2506")
    _, to_answer = save_scripted_model(tmp_path, template, script, "At noon.")
    async with serving_folder(tmp_path) as client:
        message = (await client.chat.completions.create(**ASK, tools=TOOLS)).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "12"}
        second = ASK | {"messages": [*QUESTION, message.to_dict(), result]}
        reply = await client.chat.completions.create(**second, tools=TOOLS, logit_bias=to_answer)
    assert calls_of(message) == [("get_tide", {"port": "Dover"})]
    assert reply.choices[0].message.content == "At noon."


async def test_control_tokens_in_a_reply(tmp_path):
    save_scripted_model(tmp_path, SAMPLES["hermes"].template, "Seven<|end|>Eight")
    async with serving_folder(tmp_path) as client:
        for options, expected in [
            ({}, "SevenEight"),
            ({"stop": ["<|end|>"]}, "Seven"),
            ({"extra_body": {"skip_special_tokens": False}}, "Seven<|end|>Eight"),
        ]:
            reply = await client.chat.completions.create(**ASK, **options)
            assert reply.choices[0].message.content == expected
