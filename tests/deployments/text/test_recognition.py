"""Layouts that no code here was written for: what each template renders must read back."""

import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.protocol.messages import Conversation
from tests.support.reply_formats import parse, splits, template_of

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ @THOUGHT % m.reasoning_content if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}{% set all = loop %}@CALL{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
NAME, JSON, VALUE = (
    "{{ f.name }}",
    "{{ f.arguments | tojson }}",
    "{{ v if v is string else v | tojson }}",
)


def each(member, separator=""):
    after = f"{{{{ {separator!r} if not loop.last }}}}"
    return f"{{% for k, v in f.arguments.items() %}}{member}{after}{{% endfor %}}"


def block(opener, call, separator, closer):
    before = f"{{{{ {opener!r} if all.first else {separator!r} }}}}"
    return f"{before}{call}{{{{ {closer!r} if all.last }}}}"


CALLS = {
    "name in the tag": f"<function={NAME}>{JSON}</function>",
    "name as the tag": f"<use><{NAME}>{JSON}</{NAME}></use>",
    "name as the key": block("<|a|>[", f'{{{{ "{{" }}}}"{NAME}": {JSON} }}', ", ", "]<|z|>"),
    "object in an object": '<|c|>{{ {"type": "function", "function": f} | tojson }}',
    "id first": block(
        "<|GO|>[\n",
        '  {{ {"n": all.index0 | string, "tool_name": f.name, "with": f.arguments} | tojson }}',
        ",\n",
        "\n]<|STOP|>",
    ),
    "quoted arguments": '<c>{{ {"name": f.name, "arguments": f.arguments | tojson} | tojson }}</c>',
    "elements": f"<call>\n<name>{NAME}</name>\n<input>{JSON}</input>\n</call>",
    "attributes": f'<call id="{{{{ c.id }}}}" name="{NAME}" n="{{{{ all.index }}}}">{JSON}</call>',
    "plain xml": f'<invoke tool="{NAME}">'
    + each(f"<{{{{ k }}}}>{VALUE}</{{{{ k }}}}>")
    + "</invoke>",
    "json values": f"<t>{NAME}" + each("<k>{{ k }}</k><v>{{ v | tojson }}</v>") + "</t>",
    "cdata": f'<f n="{NAME}">'
    + each("<p n=\"{{ k }}\">{{ '<![CDATA[%s]]>' % v if v is string else v | tojson }}</p>")
    + "</f>",
    "python list": block("[", f"{NAME}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", ", ", "]"),
    "lines": f"Action: {NAME}\nAction Input: {JSON}{{{{ '\\n' }}}}",
    "no brackets": f"@@call {NAME}@@" + each(f"@@arg {{{{ k }}}}@@{VALUE}@@/arg@@") + "@@/call@@",
    "bare": '{{ {"tool": f.name, "args": f.arguments} | tojson }}{{ "\\n" }}',
}
THOUGHTS = ["<q:hm>%s</q:hm>", "◁mull▷\n%s\n◁/mull▷\n\n", "Thought: %s\n---\n", "@@hm@@%s@@/hm@@"]
ARGUMENTS = [
    {"port": 'Å "b" <c>\n\\d', "days": 2, "span": {"at": [1.5, "x"]}},
    {"port": "1066"},
    {},
]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get.tide", "parameters": PARAMETERS}}]
ASK = {"role": "user", "content": "When?"}


@pytest.mark.parametrize("layout", CALLS)
def test_a_layout_is_read_from_its_template(layout):
    thought = THOUGHTS[list(CALLS).index(layout) % len(THOUGHTS)]
    source = TEMPLATE.replace("@THOUGHT", repr(thought)).replace("@CALL", CALLS[layout])
    functions = [{"name": "get.tide", "arguments": arguments} for arguments in ARGUMENTS]
    turn = {"role": "assistant", "content": "" if layout == "bare" else "One moment.\n"}
    turn |= {"tool_calls": [{"id": "c-7", "function": f} for f in functions]}
    turn |= {"reasoning_content": "Is 1 < 2?"}
    (whole,), _ = render_jinja_template([[ASK, turn]], tools=TOOLS, chat_template=source)
    template = template_of(source)
    assert template.format_reason is None
    rendered = template.render(Conversation([ASK], TOOLS))
    text = whole.removeprefix(rendered.text).removesuffix("<|im_end|>\n")
    expected = ("Is 1 < 2?", turn["content"].strip(), [("get.tide", a) for a in ARGUMENTS])
    for pieces in splits(text, random.Random(0)):
        assert parse(pieces, rendered.format, TOOLS) == expected
