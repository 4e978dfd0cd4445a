"""Each grammar is compiled by llguidance and walked token by token, as the engine does."""

import copy
import json
import random
import re
from functools import cache

import jsonschema
import pytest

from deployments.engine.grammar import Grammar
from deployments.errors import InvalidRequest
from deployments.protocol.messages import Constraint, Conversation
from deployments.text.constraints import build_grammar
from tests.support.reply_formats import SAMPLES, TOOLS, each_format, parse, sample_format

VOCAB_SIZE = 576
PLACE = {
    "type": "object",
    "properties": {"place": {"$ref": "#/$defs/city"}},
    "required": ["place"],
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
OSLO = '{"place": "Oslo"}'
each_way_to_write_markers = pytest.mark.parametrize(
    "tokenizer", ["hf-spelled", "hf-special", "gguf-added"], indirect=True
)


@cache
def vocabulary(tokenizer):
    return tokenizer.grammar_vocabulary(VOCAB_SIZE, sorted(tokenizer.eos_ids))


@cache
def compiled(tokenizer, lark):
    return Grammar(vocabulary(tokenizer), lark)


def start(tokenizer, lark):
    """A copy, since compiling takes longer than a walk."""
    grammar = copy.copy(compiled(tokenizer, lark))
    grammar._matcher = grammar._matcher.deep_copy()
    return grammar


@cache
def pieces_by_first_byte(tokenizer):
    pieces = [(token, tokenizer.piece(token)) for token in range(VOCAB_SIZE)]
    return [[each for each in pieces if each[1][:1] == bytes([byte])] for byte in range(256)]


def admits(tokenizer, lark, text):
    """Whether a model could write `text` and end there. Forced text may be tokenised otherwise."""
    grammar, tokens = start(tokenizer, lark), tokenizer.encode(text)
    rest = text.encode()
    while rest:
        if grammar.complete:
            return False
        banned, candidates = grammar.banned(), pieces_by_first_byte(tokenizer)[rest[0]]
        fits = [t for t, piece in candidates if rest.startswith(piece) and not banned[t]]
        if not fits:
            return False
        token = max(fits, key=lambda t: (len(tokenizer.piece(t)), t in tokens))
        grammar.accept(token)
        rest = rest[len(tokenizer.piece(token)) :]
    return grammar.complete or not grammar.banned()[min(tokenizer.eos_ids)]


def random_reply(tokenizer, lark, rng):
    grammar, tokens = start(tokenizer, lark), []
    while not grammar.complete:
        token = rng.choice((~grammar.banned()).nonzero()[0].tolist())
        if token in tokenizer.eos_ids:
            break
        grammar.accept(token)
        tokens.append(token)
    return tokenizer.decode(tokens, shown=tokens)


def grammar_of(tokenizer, kind, value, **options):
    return build_grammar(tokenizer, Constraint(kind, value, "field"), **options)


def test_a_free_reply_has_no_grammar(tokenizer):
    assert build_grammar(tokenizer, None) is None
    assert (
        build_grammar(tokenizer, None, Conversation([], TOOLS), sample_format("hermes"), True)
        is None
    )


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


def test_a_constraint_starts_after_the_reasoning(tokenizer):
    lark = grammar_of(tokenizer, "json_schema", PLACE, in_reasoning=True)
    for thought in ("</think>", "Is 1 < 2?\nYes.\n</think>\n\n", "Hm</think>\n"):
        assert admits(tokenizer, lark, thought + OSLO), thought
    for bad in (OSLO, "Hm</think>", "Hm</think>Oslo", f"Hm</think>more</think>{OSLO}"):
        assert not admits(tokenizer, lark, bad), bad


def calls_grammar(tokenizer, name, tools=TOOLS, required=True, parallel=True, **options):
    conversation = Conversation([], tools, required, parallel)
    return build_grammar(tokenizer, None, conversation, sample_format(name), **options)


@each_format
@each_way_to_write_markers
def test_required_calls(tokenizer, name):
    one, two = SAMPLES[name].one_call, SAMPLES[name].two_calls
    lark = calls_grammar(tokenizer, name)
    assert admits(tokenizer, lark, one)
    assert admits(tokenizer, lark, two) == (name != "harmony")  # there a call ends the turn
    changes = [("Dover", "Rome"), ("get_tide", "other"), ("days", "weeks"), ("2", "8")]
    for bad in ("", "Hi", *(one.replace(*change) for change in changes)):
        assert not admits(tokenizer, lark, bad), bad
    lark = calls_grammar(tokenizer, name, parallel=False)
    assert admits(tokenizer, lark, one) and not admits(tokenizer, lark, two)


RICH = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
        "day": {"type": "string", "format": "date"},
        "id": {"type": "string", "enum": ["7", "true"]},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 2}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"const": "a"}], "items": False},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "x-y": {"type": "integer", "minimum": -2, "maximum": 2},
    },
    "required": ["stops"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"enum": ["a", 1, None]}, "next": {"$ref": "#/$defs/stop"}},
            "additionalProperties": False,
        }
    },
}


@each_format
@each_way_to_write_markers
def test_the_parser_reads_whatever_the_grammar_admits(tokenizer, name):
    rng = random.Random(0)
    tools = [{"function": {"name": "plan.trip", "parameters": RICH}}]
    lark, keys = calls_grammar(tokenizer, name, tools, parallel=False), set()
    validator = jsonschema.Draft202012Validator(RICH, format_checker=jsonschema.FormatChecker())
    for _ in range(10):
        text = random_reply(tokenizer, lark, rng)
        reasoning, content, [(called, arguments)] = parse([text], name, tools)
        assert (reasoning, content, called) == ("", "", "plan.trip"), text
        validator.validate(arguments)
        keys |= arguments.keys()
    assert len(keys) > 3


@each_format
@each_way_to_write_markers
def test_a_string_is_free_and_an_open_schema_takes_any_argument(tokenizer, name):
    text = SAMPLES[name].one_call.replace("Dover", "a < b, c</d>")
    for parameters in (
        {"type": "object"},
        {"properties": {"days": {}, "port": {"type": "string"}}},
    ):
        tools = [{"function": {"name": "get_tide", "parameters": parameters}}]
        assert admits(tokenizer, calls_grammar(tokenizer, name, tools), text), parameters


@each_format
@each_way_to_write_markers
def test_with_optional_tools_a_reply_is_the_answer_or_calls(tokenizer, name):
    schema, sample = {"type": "object", "additionalProperties": {"type": "string"}}, SAMPLES[name]
    options = {"conversation": Conversation([], TOOLS), "reply_format": sample_format(name)}
    lark = grammar_of(tokenizer, "json_schema", schema, may_think=True, **options)
    for thought in ("", sample.thought % "Is 1 < 2?"):
        answer = sample.answer % '{"name": "get_tide", "part": "x"}'
        assert admits(tokenizer, lark, thought + answer)
        assert admits(tokenizer, lark, thought + sample.one_call)
        assert not admits(tokenizer, lark, thought + sample.answer % "Hi")


@each_format
@each_way_to_write_markers
def test_strict_tools_hold_calls_and_leave_prose_free(tokenizer, name):
    sample = SAMPLES[name]
    one, thought = sample.one_call, sample.thought % "Hm."
    lark = calls_grammar(tokenizer, name, STRICT, required=False, may_think=True)
    prose = sample.answer % "Is 1 < [2]?\nYes."
    for good in (prose, one, thought + prose, thought + one):
        assert admits(tokenizer, lark, good), good
    assert not admits(tokenizer, lark, one.replace("Dover", "Rome"))
    assert not admits(tokenizer, lark, thought + one.replace("Dover", "Rome"))
    if sample_format(name).calls_follow_text:
        lead = sample.answer % "Let me see.\n" + (">>>" if name == "functionary" else "")
        one = one.removeprefix(sample.before_calls)
        assert admits(tokenizer, lark, lead + one)
        assert not admits(tokenizer, lark, lead + one.replace("Dover", "Rome"))


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm", "llama3", "deepseek_v3.2", "kimi"])
def test_required_calls_start_after_the_reasoning(tokenizer, name):
    lark = calls_grammar(tokenizer, name, in_reasoning=True)
    assert admits(tokenizer, lark, "Hm.\n</think>\n\n" + SAMPLES[name].two_calls)
    assert not admits(tokenizer, lark, "Hm.\n</think>\n\nHi")


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/a"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "not": {"const": "x"}},
        {"type": "string", "maxLength": "3"},
        {"type": 5},
        {"enum": []},
        [],
    ],
    ids=str,
)
def test_a_tools_schema_that_cannot_be_enforced_is_refused(tokenizers, name, schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    with pytest.raises(InvalidRequest, match="schema of the tool 'f'") as caught:
        calls_grammar(tokenizers["hf-special"], name, tools)
    assert caught.value.field == "tools"
