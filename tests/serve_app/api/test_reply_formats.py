"""Scripted models in each reply format, through the `openai` package and the real application."""

import json
import random
import re
from dataclasses import replace

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.protocol.messages import Conversation, Delta, GenerateRequest
from serve_app.http.output_parser import ReplyParser
from tests.support.reply_formats import (
    CALLS,
    PUBLISHED,
    SAMPLES,
    TOOLS,
    name_of,
    parse,
    published,
    sample_format,
    splits,
)
from tests.support.scripted_models import save_scripted_model, serving_folder

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "When is high water?"}]
ASK = {"model": "chat", "messages": QUESTION, "temperature": 0, "max_tokens": 200}

# Only its maker's `response_template` describes it, since a value cannot have two lines.
MAKERS = replace(
    SAMPLES["hermes"],
    call="<run {{ f.name }}>{% for pair in f.arguments.items() %}{{ '%s: %s\\n' % pair }}"
    "{% endfor %}</run>",
    first="<run get_tide>days: 2\nport: Dover\n</run>",
    second="<run get_time></run>",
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
            "content": "kv-lines",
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
    script, answer = script + sample.last, sample.answer % "At noon." + sample.last
    _, to_answer = save_scripted_model(tmp_path, sample.template, script, answer, **files)
    async with serving_folder(tmp_path) as client:
        assert client.text_model.reply_format == name_of(name)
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
    opener, closer = sample_format(name).prose.thought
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
        reply = await client.chat.completions.create(**ASK, **options, reasoning_effort="none")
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
            {"tools": TOOLS},
            (None, None, [("get_tide", {"port": "Dover"})]),
        ),
        ("openai-gpt-oss-120b", HARMONY, {}, ("Simple sum.", "Seven", [])),
        ("MiniMax-M3", "</mm:think>Seven", {}, (None, "Seven", [])),
        (
            "Kimi-K3",
            "Seven<|close|>response<|sep|><|close|>message<|sep|>",
            {"reasoning_effort": "none"},
            (None, "Seven", []),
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


def written_by(source, tools):
    """What follows the prompt when transformers renders a turn with reasoning and a call."""
    function = {"name": "get_tide", "arguments": CALLS[0][1]}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Look.", "thinking": "Look."}
    turn["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": function}]
    options = {"tools": tools, "chat_template": source, "enable_thinking": True, "thinking": True}
    options |= {"bos_token": "", "eos_token": "", "thinking_mode": "enabled"}
    (prompt,), _ = render_jinja_template([QUESTION], add_generation_prompt=True, **options)
    (whole,), _ = render_jinja_template([[*QUESTION, turn]], **options)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).rstrip()


HERMES_CALL = SAMPLES["hermes"].one_call
# For templates that render no calls or no reasoning, or that transformers cannot render so.
SCRIPTS = {
    "HuggingFaceTB-SmolLM3-3B": f"<think>Look.</think>{HERMES_CALL}",
    "LFM2.5-Instruct": f"<think>Look.</think>{SAMPLES['lfm2'].one_call}",
    "Kimi-K2-Instruct": SAMPLES["kimi"].one_call,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": f"Look.</think>{SAMPLES['deepseek_v3'].one_call}",
    "deepseek-ai-DeepSeek-V3.1": f"Look.</think>{SAMPLES['deepseek_v3.1'].one_call}",
    "ibm-granite-granite-3.3-2B-Instruct": f"<think>Look.</think>{SAMPLES['granite'].one_call}",
    "meetkai-functionary-medium-v3.2": SAMPLES["functionary"].one_call,
    "google-gemma-2-2b-it": HERMES_CALL,
    "microsoft-Phi-3.5-mini-instruct": HERMES_CALL,
}
END_OF_TURN = r"(<\|(im_end|eot_id|end_of_msg|call|tool_response)\|?>|<｜end▁of▁\w+｜>|\[e~\[)$"
TOKEN = (
    r"\]<\]minimax\[>\[|｜DSML｜|<[|｜](?!DSML)[^<>]+>|</?[\w:]*(?:think|tool_call)\|?>|\[[A-Z_]+\]"
)


@pytest.mark.parametrize("file", sorted(path.stem for path in PUBLISHED.glob("*.jinja")))
async def test_a_round_trip_with_each_published_template(tmp_path, file):
    properties = {"days": {"type": "integer"}, "port": {"type": "string"}}
    function = {"name": "get_tide", "description": "Tides"}
    function["parameters"] = {"type": "object", "properties": properties}
    source, tools = published(file), [{"type": "function", "function": function}]
    script = SCRIPTS.get(file) or re.sub(END_OF_TURN, "", written_by(source, tools))
    markers = sorted({"</think>", *re.findall(TOKEN, script)})
    save_scripted_model(tmp_path, source, script, markers=markers, after="<|sep|>")
    async with serving_folder(tmp_path) as client:
        options = {"tools": tools, "reasoning_effort": "high"}
        async with client.chat.completions.stream(**ASK, **options) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        rendered = client.text_model.template.render(client.requests[-1].prompt)
    expected = ("Look." if "Look." in script else "", "", CALLS[:1])
    reasoning = getattr(message, "reasoning_content", "")
    assert (reasoning or "", message.content or "", calls_of(message)) == expected
    for pieces in splits(script, random.Random(0)):
        assert parse(pieces, rendered.format, tools, rendered.in_reasoning) == expected


async def test_only_strict_tools_must_be_enforceable(tmp_path):
    def tool(name, strict, **port):
        parameters = {"type": "object", "properties": {"port": port}}
        function = {"name": name, "parameters": parameters, "strict": strict}
        return {"type": "function", "function": function}

    look_ahead = {"type": "string", "pattern": r"^(?!\.)[A-Za-z.]+$"}
    save_scripted_model(tmp_path, SAMPLES["hermes"].template, "Fine.")
    first, last = tool("first", True, type="string"), tool("last", True, type="string")
    async with serving_folder(tmp_path) as client:
        loose = tool("get_tide", False, **look_ahead)
        reply = await client.chat.completions.create(**ASK, tools=[first, loose])
        assert reply.choices[0].message.content == "Fine."
        (quote,) = client.text_model.tokenize('"')
        required = {"tool_choice": "required", "parallel_tool_calls": False}
        required["reasoning_effort"] = "none"
        reply = await client.chat.completions.create(
            **ASK, **required, tools=[loose], logit_bias={str(quote): 50}
        )
        assert calls_of(reply.choices[0].message) == [("get_tide", {"port": ""})]
        tools = [first, loose, tool("lookup", True, **look_ahead), last]
        with pytest.raises(openai.BadRequestError, match="the tool 'lookup' is strict") as caught:
            await client.chat.completions.create(**ASK, tools=tools)
        assert caught.value.param == "tools"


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
