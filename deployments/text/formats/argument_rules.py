"""Grammar rules that hold a call's arguments to the tool's schema, where they are not plain JSON.

llguidance compiles every part that is JSON. This module adds the members of an object in another
syntax, and strings without quotes. A keyword that it cannot enforce is refused.
"""

import json
from collections.abc import Callable, Mapping, Set
from typing import Any

from deployments.text.formats.lark import ANY_TEXT, Lark, literal, regex
from deployments.text.formats.schema import (
    JSON_TYPES,
    Schema,
    UnsupportedSchema,
    alternatives,
    keyword,
)

Member = Callable[[str, Any], str]
"""The expression for one member, from that of its key and from its value's schema."""

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_CONSTANTS: dict[str, tuple[bool | None, ...]] = {"boolean": (True, False), "null": (None,)}
_UNSUPPORTED = (
    {"not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"}
    | {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
}


def parameters_of(function: Mapping[str, Any]) -> Schema:
    # Left open, a model may invent arguments that the function would not take.
    schema = function.get("parameters") or {"properties": {}}
    if _COMBINERS & schema.keys():
        return {"type": "object", **schema}
    return {"type": "object", "additionalProperties": "properties" not in schema, **schema}


class ArgumentRules:
    def __init__(self, lark: Lark, function: Mapping[str, Any]) -> None:
        self.lark = lark
        self.root = parameters_of(function)

    def alternatives(self, schema: Any) -> list[Schema]:
        return alternatives(schema, self.root)

    def typed(self, schema: Any) -> list[Schema]:
        """The alternatives, each with one `type`."""
        return [
            {**each, "type": name}
            for each in self.alternatives(schema)
            for name in ([each["type"]] if "type" in each else JSON_TYPES)
        ]

    def arguments(self, member: Member, separator: str, sort: bool) -> str:
        roots = self.alternatives(self.root)
        options = [self.members(each, member, separator, sort) for each in roots]
        if options == [""]:
            return ""
        return self.lark.one_of(filter(None, options)) + ("" if all(options) else "?")

    def members(self, schema: Schema, member: Member, separator: str, sort: bool) -> str:
        """An object's members in the schema's order, or sorted; "" if it has none."""
        refuse_unsupported(schema)
        lark, between = self.lark, self.lark.text(separator)
        extra = schema.get("additionalProperties", "properties" not in schema)
        required = set(map(str, keyword(schema, "required", list, [])))
        properties = dict(keyword(schema, "properties", dict, {}))
        properties |= dict.fromkeys(sorted(required - properties.keys()), extra or True)
        keys = sorted(properties, key=str.lower) if sort else list(properties)

        # From the last member back. `first` starts the object, and `rest` follows a member.
        first = rest = ""
        if extra is not False:
            known = f" & ~({' | '.join(map(literal, keys))})" if keys else ""
            item = lark.rule(member(lark.terminal(f"/[a-zA-Z0-9_.-]+/{known}"), extra))
            rest = f"({between} {item})*"
            first = f"{item} {rest}"
        for key in (key for key in reversed(keys) if properties[key] is not False):
            item = lark.rule(member(literal(key), properties[key]))
            skipped = [first] if first and key not in required else []
            first = lark.one_of([f"{item} {rest}", *skipped])
            rest = lark.rule(f"({between} {item}){'' if key in required else '?'} {rest}")
        return f"({first})?" if first and not required else first

    def json(self, schema: Schema) -> str:
        """A part of the tool's schema as JSON. Python's constants are let through as well."""
        if '"$ref"' in json.dumps(schema):
            schema = {**_rebased(schema), "$defs": {"root": _rebased(self.root)}}
        constants = _CONSTANTS.get(schema.get("type", ""), ())
        spelled = [literal(str(each)) for each in constants if each in schema.get("enum", [each])]
        return self.lark.one_of([self.lark.json(schema), *spelled])

    def string_through(self, schema: Schema, closer: str, gap: str = "") -> str:
        """An unquoted string, `gap` and `closer`. A model may leave the gap out after free text."""
        refuse_unsupported(schema)
        if "enum" in schema:
            return self.lark.one_of(self.lark.text(text + gap + closer) for text in schema["enum"])
        limits = []
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = (
                keyword(schema, "minLength", int, 0),
                keyword(schema, "maxLength", int, ""),
            )
            limits.append(rf"/(.|\n){{{least},{most}}}/")
        if pattern := keyword(schema, "pattern", str, ""):
            before = "" if pattern.startswith("^") else ANY_TEXT
            after = "" if pattern.endswith("$") else ANY_TEXT
            limits.append(f"({before} {regex(pattern)} {after})")
        if pattern := _STRING_FORMATS.get(keyword(schema, "format", str, "")):
            limits.append(regex(pattern))
        if not limits:
            return self.lark.text_through(closer)
        return self.lark.text_through(closer, " & ".join(limits), gap)


def refuse_unsupported(schema: Schema, also: Set[str] = frozenset()) -> None:
    if names := sorted(name for name in schema.keys() & {*_UNSUPPORTED, *also} if schema[name]):
        raise UnsupportedSchema(f"'{names[0]}' is not supported in this model's format")


def _rebased(schema: Any) -> Any:
    """With its references pointing into a copy of the tool's schema, under `$defs`."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {name: _rebased(value) for name, value in schema.items() if name != "$id"}
    if isinstance(copy.get("$ref"), str):
        copy["$ref"] = copy["$ref"].replace("#", "#/$defs/root", 1)
    return copy
