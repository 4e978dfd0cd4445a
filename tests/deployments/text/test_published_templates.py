"""Makers' own templates, from the folder beside the checkout, against transformers' rendering."""

import random
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from serve_app.http.messages import ConversationBody
from tests.support.reply_formats import TOKENS, parse, published, splits, template_of

FORMATS = {
    "GLM-4.6": "glm",
    "GLM-5.2": "glm",
    "Kimi-K3": "template",
    "LFM3": "qwen_xml",
    "MiniMax-M2": "template",
    "MiniMax-M3": "template",
    "deepseek-ai-DeepSeek-V4": "deepseek_v3.2",
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "Kimi-K2-Instruct": "kimi",
    "LFM2.5-Instruct": "lfm2",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral_args",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.5-4B": "qwen_xml",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "deepseek_v3",
    "deepseek-ai-DeepSeek-V3.1": "deepseek_v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek_v3.2",
    "google-gemma-2-2b-it": "generic",
    "google-gemma-4-31B-it": "gemma4",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "meetkai-functionary-medium-v3.2": "functionary",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral_args",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "openai-gpt-oss-120b": "harmony",
}
each_template = pytest.mark.parametrize("file", FORMATS)

PROPERTIES = {
    "port": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
    "live": {"type": "boolean", "description": "Measured"},
    "span": {"type": "object", "description": "When"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
FUNCTION = {"name": "get_tide", "description": "Gives the tides", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = [
    {"port": 'Å "b" <c>\n\\d', "days": 2, "live": True, "span": {"at": [1.5, "x"]}},
    {"port": "1066"},
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments, content="", ids=("abcdefgh0", "abcdefgh1"), **more):
    """An assistant turn with calls, and their results."""
    functions = [{"name": "get_tide", "arguments": each} for each in arguments]
    calls = [{"id": ids[i], "type": "function", "function": f} for i, f in enumerate(functions)]
    results = [turn("tool", f"Result{i}", tool_call_id=c["id"]) for i, c in enumerate(calls)]
    return [turn("assistant", content, tool_calls=calls, **more), *results]


SYSTEM, ASK, ANSWER = turn("system", "Rule0"), turn("user", "Ask0"), turn("assistant", "Answer0")
AGAIN = turn("user", "Ask1")


@cache
def template(file):
    return template_of(published(file))


def render(file, messages, **body):
    return template(file).render(ConversationBody(messages=messages, **body).conversation())


def texts_of(messages):
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    ports = [call["function"]["arguments"]["port"] for call in calls]
    return [text for text in (*(message["content"] for message in messages), *ports) if text]


@each_template
def test_the_format_is_recognised(file):
    assert template(file).format_name == FORMATS[file]
    assert (template(file).format_reason is None) == (FORMATS[file] != "generic")


@each_template
def test_the_prompt_is_that_of_transformers_wherever_that_is_valid(file):
    """It is valid if it does not raise, and holds every text and the tools."""
    histories = [
        [ASK],
        [SYSTEM, ASK],
        [SYSTEM, ASK, ANSWER, AGAIN],
        [SYSTEM, turn("system", "Rule1"), ASK, AGAIN],
        [ASK, *calling({"port": "Port0"})],
        [SYSTEM, ASK, *calling({"port": "Port0"}, content="Wait0"), ANSWER, AGAIN],
    ]
    compared = 0
    for messages in histories:
        for tools, switch in [(None, {}), (TOOLS, {}), (TOOLS, {"enable_thinking": False})]:
            options = {"tools": tools, "chat_template": published(file), **TOKENS, **switch}
            try:
                (expected,), _ = render_jinja_template(
                    [messages], add_generation_prompt=True, **options
                )
            except Exception:
                continue
            needed = [*texts_of(messages), *(["Gives the tides"] if tools else [])]
            # Given "" and not None, this template renders an empty answer after the call.
            is_spoiled = FORMATS[file] == "deepseek_v3" and len(messages) == 3
            if all(text in expected for text in needed) and not is_spoiled:
                text = render(file, messages, tools=tools, chat_template_kwargs=switch).text
                assert text == expected
                compared += 1
    assert compared >= 1


@each_template
def test_no_conversation_of_ordinary_turns_is_refused_or_loses_text(file):
    rng = random.Random(0)
    for _ in range(25):
        messages = []
        for i in range(rng.randint(1, 6)):
            ports = [{"port": f"Port{i}{n}"} for n in range(rng.randint(1, 2))]
            ids = [f"call_{i}_{n}" for n in range(2)]
            more = {"content": rng.choice(["", f"Wait{i}"]), "reasoning": rng.choice([None, "Hm"])}
            roles = ["system", "developer", "user", "assistant", "tool"]
            options = [[turn(role, f"Text{i}")] for role in roles] + [[turn("assistant", "")]]
            messages += rng.choice([*options, *[calling(*ports, ids=ids, **more)] * 2])
        messages.insert(rng.choice([0, len(messages)]), ASK)
        tools = rng.choice([None, TOOLS, [{"function": {"name": "get_tide"}}]])
        text = render(file, messages, tools=tools).text
        assert [each for each in texts_of(messages) if each not in text] == [], messages
        assert not tools or "get_tide" in text


@each_template
@pytest.mark.parametrize("last", [[ANSWER, AGAIN], calling({"port": "Port0"}, reasoning="Why0")])
def test_a_later_system_message_leaves_the_prompt_before_it_alone(file, last):
    before, after = (
        render(file, [SYSTEM, ASK, *last, *more], tools=TOOLS).text
        for more in ([], [turn("system", "Rule1")])
    )
    kept = before[: before.index(last[-1]["content"])]
    assert after.startswith(kept) and "Rule1" in after.removeprefix(kept)


@each_template
def test_a_rendered_reply_parses_back_however_it_is_split(file):
    name, options = FORMATS[file], {"tools": TOOLS, "reasoning_effort": "high"}
    reply = calling(*ARGUMENTS, reasoning="Check both.")[0]
    prompt = render(file, [ASK], **options)
    whole = render(file, [ASK, reply], add_generation_prompt=False, **options).text
    # Without the turn's header, which a model does not write.
    shared = max(n for n in range(len(prompt.text) + 1) if whole.startswith(prompt.text[:n]))
    text, in_reasoning = whole[shared:], prompt.in_reasoning and shared == len(prompt.text)
    if name == "deepseek_v3":
        text = "<" + text
    elif name == "llama3":  # one call in a turn
        text = text.replace(f"<|eot_id|>{prompt.text.rpartition('<|eot_id|>')[2]}", "; ")
    if "Check both." not in text and name != "functionary":  # the template renders no reasoning
        text = "Check both." + text if in_reasoning else f"<think>Check both.</think>{text}"
    for pieces in splits(text, random.Random(0)):
        reasoning, _, calls = parse(pieces, prompt.format, TOOLS, in_reasoning)
        assert calls == [("get_tide", arguments) for arguments in ARGUMENTS]
        assert reasoning == ("" if name == "functionary" else "Check both.")


@pytest.mark.parametrize(
    "file", ["Qwen3.5-4B", "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512"]
)
def test_an_assistant_turns_reasoning_reaches_the_prompt_under_either_name(file):
    first, second = (
        render(file, [ASK, *calling({"port": "Dover"}, **{key: "Why0"})], tools=TOOLS).text
        for key in ("reasoning", "reasoning_content")
    )
    assert first == second and "Why0" in first


@pytest.mark.parametrize(
    ("file", "effort", "sign"),
    [
        ("openai-gpt-oss-120b", "xhigh", "Reasoning: high"),
        ("openai-gpt-oss-120b", "none", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("Qwen3.5-4B", "none", "<think>\n\n</think>"),
        ("GLM-4.6", "none", "/nothink"),
        ("MiniMax-M3", "none", "Current thinking mode: disabled"),
        ("Kimi-K3", "minimal", "`thinking_effort=low`"),
        ("google-gemma-4-31B-it", "low", "<|think|>"),
    ],
)
def test_reasoning_effort(file, effort, sign):
    assert sign in render(file, [ASK], reasoning_effort=effort).text
    assert sign not in render(file, [ASK]).text


def test_text_before_a_call_does_not_end_gemmas_turn():
    messages = [ASK, *calling({"port": "Dover"}, content="Wait0")]
    text = render("google-gemma-4-31B-it", messages, tools=TOOLS).text
    assert "Wait0<|tool_call>" in text and text.endswith("<tool_response|>")
