"""Grammar rules for literals with bare keys and a token for a quote: `{KEY:<|"|>TEXT<|"|>}`."""

from collections.abc import Callable
from typing import Any

from deployments.text.formats.argument_rules import ArgumentRules, refuse_unsupported
from deployments.text.formats.base import Function
from deployments.text.formats.lark import Lark
from deployments.text.formats.schema import Schema, json_type, keyword


class LiteralRules(ArgumentRules):
    """There are no spaces. With `sorts`, keys are in order, as the model's template writes them."""

    def __init__(self, lark: Lark, function: Function, quote: str, sorts: bool) -> None:
        super().__init__(lark, function)
        self._quote, self._sorts = quote, sorts

    def value(self, schema: Any) -> str:
        def options() -> str:
            return self.lark.one_of(map(self._of_type, self.typed(schema)))

        return self.lark.recursive((self, repr(schema)), options)

    def _of_type(self, schema: Schema) -> str:
        lark, name = self.lark, schema["type"]
        if name == "string":
            return f"{lark.text(self._quote)} {self.string_through(schema, self._quote)}"
        if name not in ("array", "object"):
            return self.json(schema)
        if "enum" in schema:
            return lark.one_of(lark.text(self._write(value)) for value in schema["enum"])
        if name == "array":
            items = items_rule(schema, self.value, '","')
            return f'"[" {items} "]"'
        members = self.members(schema, lambda k, v: f'{k} ":" {self.value(v)}', ",", self._sorts)
        return f'"{{" {members} "}}"'

    def _write(self, value: Any) -> str:
        match json_type(value):
            case "string":
                return f"{self._quote}{value}{self._quote}"
            case "array":
                return f"[{','.join(map(self._write, value))}]"
            case "object":
                return "{" + ",".join(f"{k}:{self._write(value[k])}" for k in sorted(value)) + "}"
        return "null" if value is None else str(value).lower()


def items_rule(schema: Schema, value: Callable[[Any], str], comma: str) -> str:
    """A list's items, without its brackets."""
    refuse_unsupported(schema)
    least, most = keyword(schema, "minItems", int, 0), keyword(schema, "maxItems", int, None)
    fixed = [value(each) for each in keyword(schema, "prefixItems", list, [])[:most]]
    if schema.get("items") is False or most == len(fixed):
        return f" {comma} ".join(fixed)
    item = value(schema.get("items", True))
    head = fixed or [item]
    counts = f"{max(0, least - len(head))},{'' if most is None else most - len(head)}"
    more = "" if most == len(head) else f" ({comma} {item}){{{counts}}}"
    items = f" {comma} ".join(head) + more
    return items if least else f"({items})?"
