"""LFM2's format, in Python: `<|tool_call_start|>[NAME(KEY="TEXT")]<|tool_call_end|>`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deployments.text.formats.base import Function
from deployments.text.formats.members import Around, Members
from deployments.text.formats.named_calls import NamedCalls

_KEYWORDS = Members(values=(Around("number", "=", ""),), separator=", ", closer=")", quote='"')


@dataclass(frozen=True, kw_only=True)
class Lfm2(NamedCalls):
    name: str = "lfm2"
    opener: str = "<|tool_call_start|>"
    lead: str = "["
    after_name: str = "("
    members: Members | None = _KEYWORDS
    separator: str = ", "
    closer: str = "]<|tool_call_end|>"

    def is_taught_by(self, prompt: str) -> bool:
        return re.search(r"List of tools: (<\|tool_list_start\|>)?\[\{", prompt) is not None

    def write_calls(self, functions: Sequence[Function]) -> str:
        calls = (f"{each['name']}({_write_arguments(each['arguments'])})" for each in functions)
        return f"{self.opener}[{', '.join(calls)}{self.closer}"


def _write_arguments(arguments: Any) -> str:
    if not isinstance(arguments, Mapping):
        return str(arguments)
    return ", ".join(f"{key}={_write(value)}" for key, value in arguments.items())


def _write(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_write, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_write(k)}: {_write(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
