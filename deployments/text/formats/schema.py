"""Reads a JSON schema as a list of plain alternatives, each of one type, in bounded time."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")

_MAX_STEPS = 256
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$defs", "definitions"})
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


class UnsupportedSchema(Exception):
    """The schema is invalid, or has a keyword that cannot be enforced here."""


def json_type(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Without `$ref`, `allOf`, `anyOf` or `oneOf` at the top. `type` is one name, or absent."""
    plain: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # merged so far, and yet to merge
    for _ in range(_MAX_STEPS):
        if not pending:
            return plain
        merged, rest = pending.pop()
        if not rest:
            plain += _by_type(merged)
            continue
        first, *rest = rest
        if isinstance(first, bool):
            pending += [(merged, rest)] if first else []
            continue
        if not isinstance(first, Mapping):
            raise UnsupportedSchema("a schema must be an object")
        own = dict(first)
        if own.get("not") in ({}, True):  # no value meets it; zod writes it for `undefined`
            continue
        rest += keyword(own, "allOf", list, [])
        if "$ref" in own:
            rest.append(_resolve(keyword(own, "$ref", str, ""), root))
        if "anyOf" in own and "oneOf" in own:
            rest.append({"oneOf": own.pop("oneOf")})
        choices = keyword(own, "anyOf", list, None) or keyword(own, "oneOf", list, [True])
        if len(choices) + len(rest) > _MAX_STEPS:
            break
        own = {k: v for k, v in own.items() if k not in ("allOf", "$ref", "anyOf", "oneOf")}
        merged = _merge(merged, own)
        if merged.get("type") == []:
            continue
        pending += [(merged, rest if c is True else [*rest, c]) for c in reversed(choices)]
    raise UnsupportedSchema("its references and unions are too many, or circular")


def member(schema: Any, key: str, root: Schema) -> Any:
    """The schema of an object's member. `{}` if it does not tell."""
    try:
        found = [
            keyword(each, "properties", dict, {}).get(key, each.get("additionalProperties", False))
            for each in alternatives(schema, root)
        ]
    except UnsupportedSchema:
        return {}
    return {"anyOf": found}


def item(schema: Any, root: Schema) -> Any:
    """The schema of any of a list's items. `{}` if it does not tell."""
    try:
        found = [
            inner
            for each in alternatives(schema, root)
            for inner in (*keyword(each, "prefixItems", list, []), each.get("items", False))
        ]
    except UnsupportedSchema:
        return {}
    return {"anyOf": found}


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """The JSON types that a value may have. None if the schema does not tell."""
    try:
        options = alternatives(schema, root)
    except UnsupportedSchema:
        return frozenset()
    types = {each.get("type", "").lower() for each in options}
    types |= {"null" for each in options if each.get("nullable") is True}
    return frozenset() if "" in types else frozenset(types)


def keyword(schema: Schema, name: str, kind: type, default: Any) -> Any:
    if name in schema and not isinstance(schema[name], kind):
        raise UnsupportedSchema(f"'{name}' has a value of the wrong type")
    return schema.get(name, default)


def _resolve(reference: str, root: Schema) -> Any:
    document, *path = reference.split("/")
    target: Any = {"#": root}
    try:
        for step in (document, *path):
            step = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
    except (LookupError, TypeError, ValueError):
        raise UnsupportedSchema(f"'{reference[:80]}' refers to nothing") from None
    return target


def _merge(first: Schema, second: Schema) -> Schema:
    merged = {**first, **second}
    for name in (first.keys() & second.keys()) - _ANNOTATIONS:
        if name == "required":
            merged[name] = keyword(first, name, list, []) + keyword(second, name, list, [])
        elif name == "properties":
            one, two = keyword(first, name, dict, {}), keyword(second, name, dict, {})
            merged[name] = one | two | {k: {"allOf": [one[k], two[k]]} for k in one if k in two}
        elif name == "type":
            ours, theirs = _type_names(first), _type_names(second)
            merged[name] = [each for each in ours if each in theirs]
            if {"integer", "number"} <= {*ours, *theirs} and not merged[name]:
                merged[name] = ["integer"]
        elif first[name] != second[name]:
            raise UnsupportedSchema(f"it combines two values of '{name}'")
    return merged


def _type_names(schema: Schema) -> list[str]:
    declared = schema.get("type", [])
    types = declared if isinstance(declared, list) else [declared]
    if len(types) > len(_TYPES) + 2 or not all(isinstance(name, str) for name in types):
        raise UnsupportedSchema("'type' is not a type's name, or a list of them")
    return types


def _by_type(schema: Schema) -> list[Schema]:
    types = _type_names(schema)
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": name} for name in types] or [schema]
    groups: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else keyword(schema, "enum", list, []):
        name = json_type(value)
        if not types or name in types or (name == "integer" and "number" in types):
            groups.setdefault(name, []).append(value)
    return [{**schema, "type": name, "enum": values} for name, values in groups.items()]
