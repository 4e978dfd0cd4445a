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
        outline = _Outline()
        numbered = json.dumps(outline.of(function.get("parameters") or {}, 0))
        if not outline.needed:
            return True

        def rendered(parameters: str) -> str:
            blank = {"name": "f", "description": "", "parameters": json.loads(parameters)}
            return self._render({**function, **blank})

        text = rendered(numbered)
        if _words(" ".join(outline.needed)).keys() - (_words(text) - self._boilerplate).keys():
            return False
        # A template may take a parameter for the keyword whose name it has.
        return not _words(outline.named(text)) - _words(rendered(outline.named(numbered)))

    def _render(self, function: Function) -> str:
        return self._renderer.sample([ASKING], [{"type": "function", "function": function}])


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))


class _Outline:
    """Puts numbers in the place of a schema's values and its members' names."""

    def __init__(self) -> None:
        self.needed: list[str] = []  # the words that a rendering must have
        self._keywords: dict[str, str] = {}  # by number, the names that could be keywords

    def of(self, schema: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            self._number()  # which no rendering will have
            return {}
        if isinstance(schema, list):
            return [self.of(each, depth + 1) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        outline = dict(schema)
        for name, value in schema.items():
            if name in _BY_NAME and isinstance(value, Mapping):
                outline[name] = {self._key(k): self.of(v, depth + 1) for k, v in value.items()}
            elif name in _SUBSCHEMAS:
                self.needed += [] if name == "items" or isinstance(value, bool) else [name]
                outline[name] = self.of(value, depth + 1)
            elif name == "type":
                self.needed += map(str, value) if isinstance(value, list) else ()
            elif name == "enum" and isinstance(value, list):
                outline[name] = [self._number() for _ in value]
            elif name == "required":
                outline[name] = []
            elif name not in _NO_MEANING and value != "":
                outline[name] = self._number()
        return outline

    def named(self, text: str) -> str:
        """With those names back in place."""
        return re.sub(rf"{_TAG}\d{{6}}", lambda match: self._keywords.get(match[0], match[0]), text)

    def _key(self, name: str) -> str:
        number = self._number()
        if name.isascii() and name.isalpha():
            self._keywords[number] = name
        return number

    def _number(self) -> str:
        self.needed.append(f"{_TAG}{len(self.needed):06}")
        return self.needed[-1]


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
