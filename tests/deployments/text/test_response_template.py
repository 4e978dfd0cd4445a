"""A maker's `response_template`: when it is used, and what it makes of a reply."""

import random

import pytest

from deployments.protocol.messages import Conversation
from deployments.text.recognition import calls_in
from deployments.text.response_template import ResponseTemplate, TemplateParser
from tests.support.reply_formats import CALLS, SAMPLES, TOOLS, splits, template_of

HERMES = SAMPLES["hermes"]
QUESTION = [{"role": "user", "content": "Hi"}]


def spec(think="think", call="tool_call"):
    calls = {"open": f"<{call}>", "close": f"</{call}>", "repeats": True, "content": "json"}
    fields = {"thinking": {"open": f"<{think}>", "close": f"</{think}>"}, "tool_calls": calls}
    return {"start_anchor": "assistant:", "fields": {**fields, "content": {}}}


@pytest.mark.parametrize(
    ("response_template", "name"),
    [
        (spec(), "hermes"),
        (spec(think="muse"), "response_template"),
        (spec(call="run"), "hermes"),
        ({"fields": 3}, "hermes"),
    ],
    ids=["a known format", "other reasoning", "fails the round trip", "invalid"],
)
def test_it_parses_unless_a_known_format_reads_the_same(response_template, name):
    template = template_of(HERMES.template, response_template=response_template)
    rendered = template.render(Conversation(QUESTION, TOOLS))
    assert template.format_name == name
    assert (rendered.response_template is not None) == (name == "response_template")


def test_with_a_template_that_takes_no_tools_it_parses_the_replies_without_them():
    template = template_of("{{ messages[0].content }}", response_template=spec(think="muse"))
    assert template.render(Conversation(QUESTION)).response_template
    assert not template.render(Conversation(QUESTION, TOOLS)).response_template


def read(pieces, prompt="assistant:"):
    parser = TemplateParser(ResponseTemplate(spec(), ()), prompt, TOOLS)
    events = [event for piece in pieces for event in parser.feed(piece, final=False)]
    events += parser.feed("", final=True)
    texts = ("".join(t for kind, t in events if kind == k) for k in ("reasoning", "content"))
    return *texts, [(call["name"], call["arguments"]) for call in calls_in(events)]


def test_a_reply_that_starts_inside_the_reasoning():
    for pieces in splits(f"Hm.</think>{HERMES.two_calls}", random.Random(0)):
        assert read(pieces, "<think>assistant:<think>") == ("Hm.", "\n", CALLS)


@pytest.mark.parametrize("rest", ["", "</tool_call> Done."])
def test_a_malformed_call_is_content(rest):
    for pieces in splits(f'{HERMES.one_call}<tool_call>{{"name": oops{rest}', random.Random(0)):
        assert read(pieces) == ("", f'<tool_call>{{"name": oops{rest}', CALLS[:1])
