"""Gets the whole of each tool's schema into the prompt, where a template would show only a part.

The template is tried on an outline of the tool, in which a number stands for each value. If it
leaves something out, or fails, it is given a plain schema, and the real one in the description.
"""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from deployments.text.formats.base import Function, Message
from deployments.text.formats.schema import Schema, UnsupportedSchema, alternatives
from deployments.text.probe import ASKING
from deployments.text.renderer import Renderer

_TAG = str(10**6 + secrets.randbelow(9 * 10**6))  # digits pass any template filter
_MAX_VERDICTS = 4096
_MAX_DEPTH = 16  # of an outline; a deeper schema goes into the description
_MAX_PLAIN_DEPTH, _MAX_PLAIN_SCHEMAS = 6, 2000  # references can multiply without end
_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_SUBSCHEMAS = frozenset({"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"})
_NO_MEANING = frozenset({"title", "$schema", "$id", "$comment", "nullable"})


class ToolSchemas:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._boilerplate = _words(self._render(_with_no_parameters({"name": "f"})))
        self._verdicts: dict[bytes, Callable[[Function], Function]] = {}  # by a tool's digest

    def shown_whole(self, tool: Message) -> Message:
        function = tool["function"]
        digest = hashlib.sha256(json.dumps(function).encode()).digest()
        if (form := self._verdicts.get(digest)) is None:
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            form = self._verdicts[digest] = self._form_for(function)
        return {**tool, "function": form(function)}

    def _form_for(self, function: Function) -> Callable[[Function], Function]:
        for form in (dict, _with_optional_keys):
            if self._render(given := form(function)) and self._shows_all(given):
                return form
        if text := self._render(_plain(function, repeats=False)):
            described = filter(None, map(_description, _properties(function).values()))
            is_shown = all(each.strip() in text for each in described)
            return lambda function: _plain(function, repeats=not is_shown)
        return lambda function: _with_no_parameters(_plain(function, repeats=True))

    def _shows_all(self, function: Function) -> bool:
        needed: list[str] = []
        outline = _outline(function.get("parameters") or {}, needed, 0)
        if not needed:
            return True
        text = self._render({**function, "name": "f", "description": "", "parameters": outline})
        return not _words(" ".join(needed)).keys() - (_words(text) - self._boilerplate).keys()

    def _render(self, function: Function) -> str:
        return self._renderer.sample([ASKING], [{"type": "function", "function": function}])


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))


def _outline(schema: Any, needed: list[str], depth: int) -> Any:
    """The schema with numbers for values. `needed` gains the words that a rendering must have."""

    def number() -> str:
        needed.append(f"{_TAG}{len(needed):06}")
        return needed[-1]

    if depth > _MAX_DEPTH:
        number()
        return {}
    if isinstance(schema, list):
        return [_outline(each, needed, depth + 1) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    outline = dict(schema)
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, Mapping):
            needed += value
            outline[name] = {key: _outline(each, needed, depth + 1) for key, each in value.items()}
        elif name in _SUBSCHEMAS:
            is_plain = name == "items" or isinstance(value, bool)
            needed += [] if is_plain else [name]
            outline[name] = _outline(value, needed, depth + 1)
        elif name == "type":
            needed += map(str, value) if isinstance(value, list) else ()
        elif name == "enum" and isinstance(value, list):
            outline[name] = [number() for _ in value]
        elif name != "required" and name not in _NO_MEANING and value != "":
            outline[name] = number()
    return outline


def _with_optional_keys(function: Function) -> Function:
    """Some templates fail on a function that has no description or no parameters."""
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {"name": "", "description": "", **function, "parameters": parameters}


def _with_no_parameters(function: Function) -> Function:
    return _with_optional_keys({**function, "parameters": None})


def _plain(function: Function, repeats: bool) -> Function:
    """Without `repeats`, the description leaves out the parameters' own descriptions."""
    whole = root = function.get("parameters") or {}
    if not repeats and (properties := _properties(function)):
        whole = {**root, "properties": {k: _undescribed(v) for k, v in properties.items()}}
    schema = f"The JSON Schema of its arguments: {json.dumps(whole, ensure_ascii=False)}"
    description = " ".join(filter(None, [function.get("description"), schema]))
    parameters = _plain_schema(root, root, 0, count())
    return _with_optional_keys({**function, "description": description, "parameters": parameters})


def _plain_schema(schema: Any, root: Schema, depth: int, made: Iterator[int]) -> dict[str, Any]:
    """With no reference or union: the first type that it allows, and `nullable`."""
    try:
        options = alternatives(schema, root)
    except UnsupportedSchema:
        options = []
    first, *others = [each for each in options if each.get("type") != "null"] or [{}]
    kept = ("type", "required") if others else ("type", "required", "enum")
    plain = {name: first[name] for name in kept if name in first}
    plain["description"] = _description(schema) or _description(first)
    if any(each.get("type") == "null" for each in options):
        plain["nullable"] = True
    if depth < _MAX_PLAIN_DEPTH and next(made) < _MAX_PLAIN_SCHEMAS:
        if isinstance(properties := first.get("properties"), Mapping):
            inner = {k: _plain_schema(v, root, depth + 1, made) for k, v in properties.items()}
            plain |= {"type": "object", "properties": inner}
        if "items" in first:
            plain["items"] = _plain_schema(first["items"], root, depth + 1, made)
    return {name: value for name, value in plain.items() if value != ""}


def _properties(function: Function) -> Mapping[str, Any]:
    properties = (function.get("parameters") or {}).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _description(schema: Any) -> str:
    text = schema.get("description") if isinstance(schema, Mapping) else None
    return text if isinstance(text, str) else ""


def _undescribed(schema: Any) -> Any:
    if not _description(schema):
        return schema
    return {name: value for name, value in schema.items() if name != "description"}
