"""For each reply format, a small chat template of our own and a reply; and the published ones."""

import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from deployments.protocol.messages import Conversation, Delta, Opening
from deployments.text.template import ChatTemplate
from serve_app.http.output_parser import ReplyParser

PUBLISHED = Path(__file__).parents[3] / "shared" / "chat-templates"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

TIDE = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "port": {"$ref": "#/$defs/port"},
    },
    "required": ["port"],
    "$defs": {"port": {"enum": ["Dover", "Århus"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_tide", "parameters": TIDE}},
    {"type": "function", "function": {"name": "get_time"}},
]
CALLS = [("get_tide", {"days": 2, "port": "Dover"}), ("get_time", {})]
ARGS = json.dumps(CALLS[0][1])


@dataclass(frozen=True)
class Sample:
    call: str  # Jinja, of `f`, a function; "" if the template renders no calls
    first: str  # the two CALLS as a model writes them
    second: str
    opener: str = ""
    between: str = ""
    closer: str = ""
    thought: str = "<think>\n%s\n</think>\n\n"
    answer: str = "%s"
    tools: str = "Tools: {{ tools | tojson }}"
    before_calls: str = ""
    last: str = ""  # of any turn of the assistant's

    @property
    def one_call(self):
        return self.before_calls + self.opener + self.first + self.closer

    @property
    def two_calls(self):
        return (
            self.before_calls + self.opener + self.first + self.between + self.second + self.closer
        )

    @property
    def template(self):
        calls = (
            "{% if m.tool_calls %}@OPEN{% for c in m.tool_calls %}{% set f = c.function %}"
            "{{ '' if loop.first else @BETWEEN }}@CALL{% endfor %}@CLOSE{% endif %}"
        )
        source = (
            f"{{% if tools %}}{self.tools}{{% endif %}}"
            "{% for m in messages %}<|im_start|>{{ m.role }}:"
            "{{ @THOUGHT % m.reasoning_content if m.reasoning_content }}"
            "{{ @ANSWER % m.content if m.content and m.role == 'assistant' else m.content or '' }}"
            f"{calls if self.call else ''}"
            f"{{{{ {self.last!r} if m.role == 'assistant' }}}}<|im_end|>{{% endfor %}}"
            "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
        )
        for name, text in {
            "@OPEN": f"{{{{ {self.before_calls!r} if not m.content }}}}{{{{ {self.opener!r} }}}}",
            "@CLOSE": f"{{{{ {self.closer!r} }}}}",
            "@BETWEEN": repr(self.between),
            "@THOUGHT": repr(self.thought),
            "@ANSWER": repr(self.answer),
            "@CALL": self.call,
        }.items():
            source = source.replace(name, text)
        return source


def _named(layout, **more):
    """A format that puts a name and then JSON into `layout`."""
    arguments = "{{ f.arguments if f.arguments is string else f.arguments | tojson }}"
    texts = [("{{ f.name }}", arguments), ("get_tide", ARGS), ("get_time", "{}")]
    return Sample(*(layout % each for each in texts), **more)


def _tagged(layout, member, separator="", **more):
    """`member` has a key and a value, in one layout for a string and in another for a number."""
    string, number = (member, member) if isinstance(member, str) else member
    loop = (
        "{% for k, v in f.arguments.items() %}"
        f"{{{{ '' if loop.first else {separator!r} }}}}"
        f"{{{{ ({string!r} if v is string else {number!r}) % (k, v) }}}}{{% endfor %}}"
    )
    written = number % ("days", 2) + separator + string % ("port", "Dover")
    call = f"{{% set members %}}{loop}{{% endset %}}{{{{ {layout!r} % (f.name, members) }}}}"
    return Sample(call, layout % ("get_tide", written), layout % ("get_time", ""), **more)


_OBJECT = '{"name": "%s", "arguments": %s}'
_DEEPSEEK = {"opener": "<｜tool▁calls▁begin｜>", "closer": "<｜tool▁calls▁end｜>"}
_DSML = '<｜DSML｜parameter name="%%s" string="%s">%%s</｜DSML｜parameter>\n'
_TYPED = '<|in|>arg key="%%s" as="%s"<|;|>%%s<|out|>arg<|;|>'
_SAID = "<|in|>say<|;|>%s<|out|>say<|;|>"
_NEXT = "<|start|>assistant"
SAMPLES = {
    "hermes": _named(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "qwen_xml": _tagged(
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
        "<parameter=%s>\n%s\n</parameter>\n",
        between="\n",
    ),
    "glm": _tagged(
        "<tool_call>%s\n%s</tool_call>",
        "<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n",
        between="\n",
    ),
    "harmony": _named(
        "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s",
        between=f"<|call|>{_NEXT}",
        thought=f"<|channel|>analysis<|message|>%s<|end|>{_NEXT}",
        answer="<|channel|>final<|message|>%s",
    ),
    "gemma4": _tagged(
        "<|tool_call>call:%s{%s}<tool_call|>",
        ('%s:<|"|>%s<|"|>', "%s:%s"),
        ",",
        thought="<|channel>thought\n%s\n<channel|>",
    ),
    "lfm2": Sample(
        "",
        'get_tide(days=2, port="Dover")',
        "get_time()",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        tools="List of tools: {{ tools | tojson }}",
    ),
    "kimi": _named(
        "<|tool_call_begin|>functions.%s:0<|tool_call_argument_begin|>%s<|tool_call_end|>",
        opener="<|tool_calls_section_begin|>",
        closer="<|tool_calls_section_end|>",
    ),
    "llama3": _named('{"name": "%s", "parameters": %s}', between="; "),
    "granite": Sample(
        "",
        *(_OBJECT % ("get_tide", ARGS), _OBJECT % ("get_time", "{}")),
        *("<|tool_call|>[", ", ", "]"),
        tools="Write <|tool_call|> followed by a JSON list, to call {{ tools | tojson }}",
    ),
    "deepseek_v3": _named(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n%s\n```<｜tool▁call▁end｜>",
        between="\n",
        tools="",
        **_DEEPSEEK,
    ),
    "deepseek_v3.1": _named(
        "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>", tools="", **_DEEPSEEK
    ),
    "deepseek_v3.2": _tagged(
        '<｜DSML｜invoke name="%s">\n%s</｜DSML｜invoke>\n',
        (_DSML % "true", _DSML % "false"),
        opener="<｜DSML｜function_calls>\n",
        closer="</｜DSML｜function_calls>",
    ),
    "mistral": _named(_OBJECT, opener="[TOOL_CALLS][", between=", ", closer="]"),
    "mistral_args": _named("[TOOL_CALLS]%s[ARGS]%s", thought="[THINK]%s[/THINK]"),
    "functionary": _named("%s\n%s", between=">>>", thought="%.0s", answer="all\n%s"),
    # No model has these tags.
    "new_object": _named(
        '{"tool": "%s", "input": %s}',
        **{"opener": "<|act|>[\n", "between": ",\n", "closer": "\n]<|/act|>"},
        **{"thought": "<|plan|>%s<|/plan|>", "answer": "<|say|>%s<|/say|>"},
    ),
    "new_named": _named("⟦do⟧%s⟦with⟧%s⟦done⟧", thought="⟦hm⟧%s⟦ok⟧"),
    "new_literals": _tagged(
        "```run\n%s(%s)\n```", ('%s="%s"', "%s=%s"), ", ", between="\n", thought="<mull>%s</mull>\n"
    ),
    "new_typed": _tagged(
        '<|in|>use id="%s"<|;|>%s<|out|>use<|;|>',
        (_TYPED % "text", _TYPED % "json"),
        **{"opener": "<|in|>acts<|;|>", "closer": "<|out|>acts<|;|>", "last": "<|out|>turn<|;|>"},
        **{"thought": "<|in|>mind<|;|>%s<|out|>mind<|;|>", "answer": _SAID},
        before_calls=_SAID % "",
    ),
    "new_nested": Sample(
        "{% macro xml(k, v) %}<|x|><{{ k }}>{% if v is mapping %}"
        "{% for key in v %}{{ xml(key, v[key]) }}{% endfor %}"
        "{% elif v is iterable and v is not string %}{% for e in v %}{{ xml('li', e) }}{% endfor %}"
        "{% else %}{{ v }}{% endif %}<|x|></{{ k }}>{% endmacro %}"
        "<|x|><use {{ f.name }}>{% for k in f.arguments %}{{ xml(k, f.arguments[k]) }}{% endfor %}"
        "<|x|></use>",
        "<|x|><use get_tide><|x|><days>2<|x|></days><|x|><port>Dover<|x|></port><|x|></use>",
        "<|x|><use get_time><|x|></use>",
        *("<|x|><uses>", "\n", "<|x|></uses>"),
        thought="<x:muse>%s</x:muse>",
    ),
}
_TOKEN = r"<[|｜](?!DSML)[^<>]+>|<\w+\|>|\[/?[A-Z_]+\]|⟦\w+⟧|</?(?:tool_call|arg_\w+|think)>"
MARKERS = sorted(
    {tag for each in SAMPLES.values() for tag in re.findall(_TOKEN, "".join(vars(each).values()))}
    | {"｜DSML｜", "<|python_tag|>", "<|return|>", "[CALL_ID]"}
)
each_format = pytest.mark.parametrize("name", SAMPLES)


def published(name):
    if not PUBLISHED.is_dir():
        pytest.skip("needs the published chat templates")
    return (PUBLISHED / f"{name}.jinja").read_text()


def template_of(source, **more):
    """For a tokenizer whose one control token ends a turn."""
    tokenizer = SimpleNamespace(template_tokens=TOKENS, added_tokens=frozenset(), eos_ids={0})
    vars(tokenizer).update({"control_tokens": {"<|im_end|>": 0}, **more})
    return ChatTemplate(source, tokenizer)


@cache
def sample_format(name):
    """The format that is read from a sample's template."""
    return template_of(SAMPLES[name].template).format


def name_of(sample):
    return "template" if sample.startswith("new_") else sample


def splits(text, rng, count=5):
    """The text whole, by characters, and cut at random."""
    yield from ([text], list(text))
    for _ in range(count):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 3, 20])))
        yield [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def parse(pieces, name, tools=TOOLS, in_reasoning=False, verbatim=False, parallel=True):
    """Reasoning, content and calls. `name` is a sample's, or a format itself."""
    name = sample_format(name) if name in SAMPLES else name
    parser = ReplyParser(Conversation([], tools, parallel_tool_calls=parallel), verbatim)
    opening = Delta(opening=Opening("", "", name, in_reasoning))
    parts = [parser.feed(d) for d in [opening, *map(Delta, pieces), Delta(finish_reason="stop")]]
    calls = [call for part in parts for call in part.calls]
    assert calls == parser.calls and len({call["id"] for call in calls}) == len(calls)
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls],
    )
