"""Compiles a chat template for Jinja's sandbox, with the filters that transformers gives it.

transformers' own renderer takes seconds to import, and refuses templates that append to a list.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A template may keep a queue. It is given copies of a request's lists."""
        is_queue = isinstance(obj, list) and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return sandbox.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)
