"""Every format's parser, on replies as models write them."""

import json
import random

import pytest

from deployments.text.formats.reply import Reply
from tests.support.reply_formats import (
    CALLS,
    MARKERS,
    SAMPLES,
    TOOLS,
    each_format,
    parse,
    sample_format,
    splits,
    template_of,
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


def events_of(text, name, tools=TOOLS):
    reply = Reply(tools).replay(text)
    next(sample_format(name).read(reply), None)
    return [event.kind for event in reply.events]


@each_format
def test_a_call_is_whole_or_has_failed_wherever_it_is_cut(name):
    text = SAMPLES[name].two_calls
    for end in range(len(text)):
        kinds, calls = events_of(text[:end], name), parse([text[:end]], name)[2]
        assert calls == CALLS[: len(calls)] and len(calls) == kinds.count("call_end")
        assert kinds.count("call_start") == len(calls) or "call_failed" in kinds


@each_format
@pytest.mark.parametrize("value", ['my "old" files', 'a"} b', 'a"}} b', 'a") b', 'a", "b'])
def test_a_stray_quote_never_gives_part_of_a_call(name, value):
    text = SAMPLES[name].one_call.replace("Dover", value)
    calls = same_however_split(text, name, ANY_PORT)[2]
    assert calls == [("get_tide", {"days": 2, "port": value})] or (
        calls == [] and "call_failed" in events_of(text, name)
    )


@pytest.mark.parametrize("name", ["qwen_xml", "hermes", "kimi", "new_named"])
def test_calls_that_end_an_unclosed_reasoning_are_made(name):
    calls, opener = SAMPLES[name].two_calls, sample_format(name).opener
    for text, expected in [
        (f"Hm.\n{calls}\n", ("Hm.", "", CALLS)),
        (f"With {opener}, then.\n{calls}", (f"With {opener}, then.", "", CALLS)),
        (f"{calls} No, wait.", (f"{calls} No, wait.", "", [])),
        (calls[:30], (calls[:30].strip(), "", [])),
    ]:
        assert same_however_split(text, name, in_reasoning=True) == expected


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
    reply = Reply(TOOLS)
    reading = sample_format(name).read(reply)
    for text in [SAMPLES[name].one_call.split("Dover")[0] + "A", *["word "] * 100]:
        reply.events.clear()
        reply.stream.push(text, ended=False)
        next(reading)
        assert text != "word " or reply.events == [("arguments", text)]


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
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "29200", "29200"),
        ({"type": ["string", "null"], "allOf": [{"type": "string"}]}, "7", "7"),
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


@each_format
def test_a_number_is_a_string_where_the_schema_says_so(name):
    text = {"anyOf": [{"not": {}}, {"type": "string"}]}
    tools = [{"function": {"name": "get_tide", "parameters": {"properties": {"days": text}}}}]
    calls = same_however_split(SAMPLES[name].one_call, name, tools)[2]
    assert calls == [("get_tide", {"days": "2", "port": "Dover"})]


def test_values_within_nested_tags_are_typed_by_the_schema():
    row = {"properties": {"li": {"type": "string"}, "tags": {"type": "array"}}, "type": "object"}
    parameters = {"properties": {"a": {"type": "array", "items": row}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    text = "<uses><use f><a><li><li>7</li><tags></tags></li></a></use></uses>".replace(
        "<", "<|x|><"
    )
    calls = same_however_split(text, "new_nested", tools)[2]
    assert calls == [("f", {"a": [{"li": "7", "tags": []}]})]


def test_a_call_id_may_be_left_out():
    source = SAMPLES["mistral_args"].template.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")
    text = "[TOOL_CALLS]get_time[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]get_time[ARGS]{}"
    assert same_however_split(text, template_of(source).format) == ("", "", CALLS[1:] * 2)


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
        ("mistral_args", '[TOOL_CALLS][{"name": "get_time"}]', "", CALLS[1:]),
        ("new_literals", "```run\nprint(1)\n```", "```run\nprint(1)\n```", []),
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
