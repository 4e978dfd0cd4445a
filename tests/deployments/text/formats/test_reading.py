"""Every format's parser, on replies as models write them."""

import json
import random

import pytest

from deployments.protocol import Conversation, Delta, Opening
from serve_app.http.output_parser import ReplyParser
from tests.support.reply_formats import (
    CALLS,
    MARKERS,
    SAMPLES,
    TOOLS,
    each_format,
    parse,
    splits,
)

ANY_PORT = [{"function": {"name": "get_tide", "parameters": {"properties": {"port": {}}}}}]


def same_however_split(text, name, tools=TOOLS, **options):
    whole, *others = (parse(p, name, tools, **options) for p in splits(text, random.Random(0)))
    assert all(other == whole for other in others), text
    return whole


@each_format
def test_reasoning_and_two_calls(name):
    sample, why = SAMPLES[name], "" if name == "functionary" else "Is 1 < 2?\nYes."
    assert same_however_split(sample.thought % why + sample.two_calls, name) == (why, "", CALLS)
    text = sample.thought % why + sample.answer % "Seven"
    assert (
        same_however_split(text, name) == same_however_split(text, name, []) == (why, "Seven", [])
    )


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral_args"])
def test_verbatim_reasoning_is_between_think_tags_in_any_format(name):
    text = SAMPLES[name].thought % "Sum." + SAMPLES[name].answer % "Seven"
    reasoning, content, _ = same_however_split(text, name, verbatim=True)
    assert (reasoning.replace("\n", ""), content) == ("<think>Sum.</think>", "Seven")


@each_format
def test_arguments_stream_as_they_are_written(name):
    parser, text = ReplyParser(Conversation([], TOOLS)), SAMPLES[name].one_call
    begun = Delta(text[: text.index("Dover") + 3], opening=Opening("", tool_format=name))
    (delta,) = parser.feed(begun).call_deltas
    assert (delta.name, delta.opens) == ("get_tide", True)
    assert (delta.arguments, parser.calls) == ('{"days": 2, "port": "Dov', [])


@each_format
def test_a_call_that_is_cut_short_is_content(name):
    text = SAMPLES[name].one_call
    text = text[: text.index("Dover") + 3]
    _, content, calls = same_however_split(text, name)
    assert calls == [] and text.endswith(content) and "days" in content


@each_format
def test_any_text_reads_the_same_however_it_is_split(name):
    rng, sample = random.Random(0), SAMPLES[name]
    whole = sample.thought % "Hm" + sample.two_calls
    noise = [*MARKERS, *' \n\\"<>{}[],é', "\\u12", sample.one_call]
    for _ in range(60):
        start, end = sorted(rng.choices(range(len(whole) + 1), k=2))
        text = whole[:start] + rng.choice(noise) + whole[rng.choice([start, end]) :]
        results = [parse(pieces, name) for pieces in splits(text, rng, 1)]
        assert results == results[:1] * 3, text


@each_format
def test_a_long_argument_is_not_held_or_read_again(name):
    parser, (before, _) = (
        ReplyParser(Conversation([], TOOLS)),
        SAMPLES[name].one_call.split("Dover"),
    )
    parser.feed(Delta(before + "A", opening=Opening("", tool_format=name)))
    for _ in range(100):
        assert [each.arguments for each in parser.feed(Delta("word ")).call_deltas] == ["word "]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, ' {"a": 1}\n\n"b" \\n ', ' {"a": 1}\n\n"b" \\n '),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "42", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "90210", "90210"),
        ({"type": "array"}, "['a', (1, None)]", ["a", [1, None]]),
        (
            {"type": "object"},
            '{"a": "</parameter></arg_value>"}',
            {"a": "</parameter></arg_value>"},
        ),
        ({}, "[1]", [1]),
        ({}, "[1] and more", "[1] and more"),
        ({"$ref": "#/properties/a"}, "1", 1),
    ],
    ids=str,
)
def test_a_value_without_quotes_is_typed_by_the_schema(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    for name, text in {
        "qwen_xml": "<tool_call>\n<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>",
        "glm": "<tool_call>f<arg_key>a</arg_key><arg_value>%s</arg_value></tool_call>",
    }.items():
        assert same_however_split(text % written, name, tools) == ("", "", [("f", {"a": value})])


def test_a_number_in_quotes_is_typed_by_the_schema():
    text = SAMPLES["llama3"].one_call.replace("2", '"2"')
    assert same_however_split(text, "llama3")[2] == CALLS[:1]


@pytest.mark.parametrize(
    "value", ['it\'s "so"\n\\ \x00 é 🙂', {"a b": [1.5, True, None, {}], "": "'"}, [], -3], ids=str
)
def test_json_and_python_values(value):
    expected = ("", "", [("get_tide", {"port": value})])
    for text in (repr(value), ascii(value), json.dumps(value)):
        call = f"<|tool_call_start|>[get_tide(port={text})]<|tool_call_end|>"
        assert same_however_split(call, "lfm2", ANY_PORT) == expected


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("mistral_args", "[TOOL_CALLS]get_time[CALL_ID]a1b2c3d4e[ARGS]{}", "", CALLS[1:]),
        ("harmony", " to=functions.get_time<|channel|>commentary json<|message|>{}", "", CALLS[1:]),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>analysis to=functions.get_time<|message|>{}<|call|>",
            "Wait.",
            CALLS[1:],
        ),
        ("harmony", "<|channel|>final<|message|>Yes.<|end|> And no.", "Yes. And no.", []),
        ("harmony", "<|channel|>final<|message|>Yes.<|end|><|start|>assis", "Yes.", []),
        ("functionary", "all\nWait.>>>get_time\n{}", "Wait.", CALLS[1:]),
        ("functionary", "all\n>>> print(1)\n>>>x\n{}", ">>> print(1)\n>>>x\n{}", []),
        ("llama3", '{"port": "Dover"}', '{"port": "Dover"}', []),
    ],
)
def test_variants(name, text, content, calls):
    assert same_however_split(text, name) == ("", content, calls)
