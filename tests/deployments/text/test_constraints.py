"""Each grammar is compiled by llguidance and walked token by token, as the engine does."""

import json
import random
import re
from functools import cache

import jsonschema
import pytest

from deployments.engine.grammar import Grammar
from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, Conversation, Delta, Opening
from deployments.text.constraints import build_grammar
from serve_app.http.output_parser import ReplyParser

VOCAB_SIZE = 576
PLACE = {
    "type": "object",
    "properties": {"place": {"$ref": "#/$defs/city"}},
    "required": ["place"],
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "weather_now"}},
]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
OSLO = '{"place": "Oslo"}'
CALLS = {  # one call, and then two
    "hermes": (
        f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
        f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>',
    ),
    "llama3": (
        f'{{"name": "weather", "parameters": {OSLO}}}',
        f'{{"name": "weather", "parameters": {OSLO}}}; '
        '{"name": "weather_now", "parameters": {}}',
    ),
    "mistral": (
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO}}}]',
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}}}, '
        '{"name": "weather_now", "arguments": {}}]',
    ),
    "mistral_args": (
        f"[TOOL_CALLS]weather[ARGS]{OSLO}",
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather_now[ARGS]{{}}",
    ),
}
each_format = pytest.mark.parametrize("tool_format", CALLS)


@cache
def vocabulary(tokenizer):
    return tokenizer.grammar_vocabulary(VOCAB_SIZE, sorted(tokenizer.eos_ids))


def admits(tokenizer, lark, text):
    """Whether a model could write `text` and end there. Forced text may be tokenised otherwise."""
    grammar, tokens = Grammar(vocabulary(tokenizer), lark), tokenizer.encode(text)
    rest = text.encode()
    while rest:
        allowed = [] if grammar.complete else (~grammar.banned()).nonzero()[0].tolist()
        fits = [t for t in allowed if (piece := tokenizer.piece(t)) and rest.startswith(piece)]
        if not fits:
            return False
        token = max(fits, key=lambda t: (len(tokenizer.piece(t)), t in tokens))
        grammar.accept(token)
        rest = rest[len(tokenizer.piece(token)) :]
    return grammar.complete or not grammar.banned()[min(tokenizer.eos_ids)]


def random_reply(tokenizer, lark, rng):
    grammar, tokens = Grammar(vocabulary(tokenizer), lark), []
    while not grammar.complete:
        token = rng.choice((~grammar.banned()).nonzero()[0].tolist())
        if token in tokenizer.eos_ids:
            break
        grammar.accept(token)
        tokens.append(token)
    return tokenizer.decode(tokens)


def grammar_of(tokenizer, kind, value, **options):
    return build_grammar(tokenizer, Constraint(kind, value, "field"), **options)


def test_a_free_reply_has_no_grammar(tokenizer):
    assert build_grammar(tokenizer, None) is None
    assert build_grammar(tokenizer, None, Conversation([], TOOLS), "hermes", True) is None


def test_any_walk_through_a_schema_validates(tokenizer):
    rng = random.Random(0)
    schema = {
        "type": "object",
        "properties": {
            "n": {"type": "integer", "minimum": -3, "maximum": 40},
            "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
            "next": {"anyOf": [{"type": "null"}, {"$ref": "#/properties/n"}]},
        },
        "required": ["n", "tags", "next"],
        "additionalProperties": False,
        "$defs": {"tag": {"type": "string", "maxLength": 3}},
    }
    lark = grammar_of(tokenizer, "json_schema", schema)
    replies = {random_reply(tokenizer, lark, rng) for _ in range(20)}
    assert len(replies) > 10
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema)


def test_a_recursive_schema(tokenizer):
    tree = {"type": "array", "items": {"$ref": "#"}}
    lark = grammar_of(tokenizer, "json_schema", tree)
    assert admits(tokenizer, lark, "[[], [[]]]")
    assert not admits(tokenizer, lark, "[[1]]")
    assert not admits(tokenizer, lark, "[    []]")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("a/b", "a/b", "a"),
        (r"a\/b", "a/b", r"a\/b"),
        (r"a\\/b", r"a\/b", "a/b"),
        ("a\nb\r", "a\nb\r", "ab"),
        ("^[0-9]{2}$", "42", "421"),
        ("^yes$|^no$", "no", "yesno"),
        (r"5\$", "5$", "5"),
        (r"a\\$", "a\\", "a"),
        ("[$^/]+", "^$/", "a"),
        ('"é+"|🙂', '"éé"', '""'),
        ("(?i)abc", "aBC", "abd"),
        ("a/ | /b", "a/ ", "a"),
    ],
)
def test_a_regex_means_what_it_does_in_python(tokenizers, pattern, good, bad):
    tokenizer = tokenizers["hf-spelled"]
    assert re.fullmatch(pattern, good) and not re.fullmatch(pattern, bad)
    lark = grammar_of(tokenizer, "regex", pattern)
    assert admits(tokenizer, lark, good)
    assert not admits(tokenizer, lark, bad)


def test_choices_are_literal_and_one_may_start_another(tokenizer):
    choices = ["no", "not sure", 'a "b" \\ /c/\n', ".*", "🙂\x7f\t"]
    lark, rng = grammar_of(tokenizer, "choice", choices), random.Random(0)
    assert {random_reply(tokenizer, lark, rng) for _ in range(150)} == set(choices)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "(a"),
        ("regex", "a\\"),
        ("regex", r"(a)\1"),
        ("json_schema", {"type": "text"}),
        ("json_schema", {"$ref": "#/$defs/missing"}),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}),
        ("json_schema", {"type": "array", "uniqueItems": True}),
    ],
)
def test_what_cannot_be_enforced_is_refused(tokenizers, kind, value):
    tokenizer = tokenizers["hf-spelled"]
    with pytest.raises(InvalidRequest, match="cannot be constrained"):
        Grammar(vocabulary(tokenizer), grammar_of(tokenizer, kind, value))


@each_format
def test_required_calls(tokenizer, tool_format):
    one, two = CALLS[tool_format]
    lark = build_grammar(tokenizer, None, Conversation([], TOOLS, True), tool_format)
    assert admits(tokenizer, lark, one) and admits(tokenizer, lark, two)
    invented = one.replace('"Oslo"', '"Oslo", "day": 1')
    for bad in ("", "Hi", one.replace("Oslo", "Rome"), one.replace("weather", "other"), invented):
        assert not admits(tokenizer, lark, bad), bad
    lark = build_grammar(tokenizer, None, Conversation([], TOOLS, True, False), tool_format)
    assert admits(tokenizer, lark, one) and not admits(tokenizer, lark, two)


@each_format
def test_the_parser_reads_whatever_the_grammar_admits(tokenizer, tool_format):
    conversation, rng = Conversation([], TOOLS, tool_required=True), random.Random(0)
    lark = build_grammar(tokenizer, None, conversation, tool_format)
    for _ in range(10):
        text = random_reply(tokenizer, lark, rng)
        reply = Delta(text, finish_reason="stop", opening=Opening("", tool_format=tool_format))
        parts = ReplyParser(conversation).feed(reply)
        assert parts.content == "" and len(parts.calls) == text.count("weather") > 0
        for function in (call["function"] for call in parts.calls):
            schema = PLACE if function["name"] == "weather" else {"const": {}}
            jsonschema.validate(json.loads(function["arguments"]), schema)


@each_format
def test_with_optional_tools_a_reply_is_the_answer_or_calls(tokenizer, tool_format):
    schema = {"type": "object", "additionalProperties": {"type": "string"}}
    options = {"conversation": Conversation([], TOOLS), "tool_format": tool_format}
    lark = grammar_of(tokenizer, "json_schema", schema, **options)
    assert admits(tokenizer, lark, '{"name": "weather", "part": "x"}')
    assert admits(tokenizer, lark, CALLS[tool_format][0])
    assert not admits(tokenizer, lark, "Hi")


@each_format
def test_strict_tools_hold_calls_and_leave_prose_free(tokenizer, tool_format):
    one, two = CALLS[tool_format]
    lark = build_grammar(tokenizer, None, Conversation([], STRICT), tool_format)
    thought = "<think>Hm.</think>\n\n"
    for good in ("Is 1 < [2]?\nYes.", one, two, thought + "Hi", thought + one):
        assert admits(tokenizer, lark, good), good
    assert not admits(tokenizer, lark, one.replace("Oslo", "Rome"))
    if tool_format != "llama3":
        assert admits(tokenizer, lark, "Let me see.\n" + one)
        assert not admits(tokenizer, lark, "Let me see.\n" + one.replace("Oslo", "Rome"))


def test_a_constraint_starts_after_the_reasoning(tokenizer):
    lark = grammar_of(tokenizer, "json_schema", PLACE, in_reasoning=True)
    for thought in ("</think>", "Is 1 < 2?\nYes.\n</think>\n\n", "Hm</think>\n"):
        assert admits(tokenizer, lark, thought + OSLO), thought
    for bad in (OSLO, "Hm</think>", "Hm</think>Oslo", f"Hm</think>more</think>{OSLO}"):
        assert not admits(tokenizer, lark, bad), bad


@each_format
def test_required_calls_start_after_the_reasoning(tokenizer, tool_format):
    lark = build_grammar(tokenizer, None, Conversation([], TOOLS, True), tool_format, True)
    assert admits(tokenizer, lark, "Hm.\n</think>\n\n" + CALLS[tool_format][1])
    assert not admits(tokenizer, lark, "Hm.\n</think>\n\nHi")
