"""The reply parser, without Ray."""

import json
import random
from itertools import pairwise

import pytest

from deployments.protocol.messages import Conversation, Delta, Opening
from serve_app.http.output_parser import ReplyParser
from tests.support import reply_formats

TOOLS = [{"function": {"name": name}} for name in ("add", "now")]
ADD, NOW = ("add", {"x": [1, 'é } </tool_call> "']}), ("now", {})
ARGS = json.dumps(ADD[1])
ADD_JSON, NOW_JSON = f'{{"name": "add", "arguments": {ARGS}}}', '{"name": "now"}'
LLAMA_ADD = ADD_JSON.replace("arguments", "parameters")


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parse(pieces, name=None, in_reasoning=False, verbatim=False, parallel=True):
    return reply_formats.parse(pieces, name, TOOLS, in_reasoning, verbatim, parallel)


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        ("hermes", tagged(ADD_JSON), "", [ADD]),
        ("hermes", f"\n{tagged(ADD_JSON)}\n{tagged(NOW_JSON)}\n", "", [ADD, NOW]),
        ("hermes", f"Let me see.\n\n{tagged(NOW_JSON)}", "Let me see.", [NOW]),
        ("hermes", f"{tagged(NOW_JSON)}\nDone.", "Done.", [NOW]),
        ("hermes", f"<tool_call>{NOW_JSON}", "", [NOW]),
        ("hermes", tagged(NOW_JSON)[:-4], "", [NOW]),
        ("hermes", tagged(json.dumps({"name": "add", "arguments": ARGS})), "", [ADD]),
        ("hermes", f"{tagged('{oops')}\n{tagged(NOW_JSON)}", tagged("{oops"), [NOW]),
        ("hermes", tagged(f"[{ADD_JSON}, {NOW_JSON}]"), "", [ADD, NOW]),
        ("hermes", tagged(f'{{"arguments": {ARGS}, "name": "add"}}'), "", [ADD]),
        ("llama3", LLAMA_ADD, "", [ADD]),
        ("llama3", f"<|python_tag|>{LLAMA_ADD}; {NOW_JSON}", "", [ADD, NOW]),
        ("llama3", f" {LLAMA_ADD}\n{NOW_JSON}", "", [ADD, NOW]),
        ("mistral", f"[TOOL_CALLS] [{ADD_JSON}, {NOW_JSON}]", "", [ADD, NOW]),
        ("mistral", f"Sure. [TOOL_CALLS][{NOW_JSON}]", "Sure.", [NOW]),
        ("mistral_args", f"[TOOL_CALLS]add[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}", "", [ADD, NOW]),
    ],
)
def test_calls(tool_format, text, content, calls):
    assert parse([text], tool_format) == parse(text, tool_format) == ("", content, calls)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (None, tagged(ADD_JSON)),
        ("hermes", " a < b, and <tool \n"),
        ("hermes", tagged(ADD_JSON)[:30]),
        ("hermes", tagged("no JSON")),
        ("hermes", tagged('{"arguments": {}}')),
        ("hermes", tagged('{"name": "add", "arguments": [1]}')),
        ("hermes", tagged('{"name": "add", "arguments": "{oops"}')),
        ("hermes", tagged('{"name": "add", "arguments": {"x": NaN}}')),
        ("hermes", tagged("[" * 2000)),
        ("llama3", '{"name": "Ann", "age": 3}'),
        ("llama3", f"For example {LLAMA_ADD}"),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS] []"),
        ("mistral_args", "[TOOL_CALLS]add[ARGS]{"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_is_not_a_call_stays_content(tool_format, text):
    assert parse([text], tool_format) == parse(text, tool_format) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "in_reasoning", "reasoning", "content"),
    [
        ("\n<think>\nOne.\n\nTwo.\n</think>\n\nYes. ", False, "One.\n\nTwo.", "Yes. "),
        ("One.\n</think>\n\nYes.", True, "One.", "Yes."),
        ("<think>\n\n</think>\n\nYes.", False, "", "Yes."),
        ("<think>Cut short </thi", False, "Cut short </thi", ""),
        (" Use <think>x</think>.", False, "", " Use <think>x</think>."),
        ("<thin", False, "", "<thin"),
    ],
)
def test_reasoning(text, in_reasoning, reasoning, content):
    for pieces in ([text], text):
        assert parse(pieces, None, in_reasoning) == (reasoning, content, [])
        assert "".join(parse(pieces, None, in_reasoning, verbatim=True)[:2]) == text


def test_a_call_inside_the_reasoning_is_not_made():
    text = f"<think>{tagged(ADD_JSON)}</think>{tagged(NOW_JSON)}"
    assert parse(text, "hermes") == (tagged(ADD_JSON), "", [NOW])


def test_without_parallel_calls_only_the_first_is_made():
    text = tagged(ADD_JSON) + tagged(NOW_JSON) * 2
    for pieces in ([text], text):
        assert parse(pieces, "hermes", parallel=False) == ("", "", [ADD])


def test_prose_and_calls_are_sent_before_the_reply_ends():
    parser = ReplyParser(Conversation([], TOOLS))
    assert parser.feed(Delta("Hi <tool", opening=Opening("", "", "hermes"))).content == "Hi"
    assert len(parser.feed(Delta(f"_call>{NOW_JSON}</tool_call>")).calls) == 1
    assert parser.finish_reason(Delta(finish_reason="stop")) == "tool_calls"
    assert parser.finish_reason(Delta(finish_reason="length")) == "length"


@pytest.mark.parametrize("tool_format", [None, "hermes", "llama3", "mistral", "mistral_args"])
def test_any_cutting_into_deltas_gives_the_same_result(tool_format):
    rng = random.Random(0)
    fragments = [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
        *(ADD_JSON, NOW_JSON, tagged(NOW_JSON), f"[TOOL_CALLS][{NOW_JSON}]", "now[ARGS]{}"),
        *(" ", "\n", "\n\n", ";", "word", "<", "</", "{", "}", "[", "]", '"', "{}"),
    ]
    with_calls = 0
    for _ in range(2000):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 8)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 3, 10, 100])))
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        options = tool_format, rng.random() < 0.2, rng.random() < 0.3
        whole = parse([text], *options)
        assert parse(pieces, *options) == whole, (pieces, options)
        with_calls += bool(whole[2])
    assert with_calls > 50 or tool_format is None
