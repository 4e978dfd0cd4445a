"""Writes the grammar, in llguidance's Lark syntax, for a constraint and for required tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from deployments.engine.interfaces import Tokenizer
from deployments.protocol import Constraint, Conversation, ToolFormat

# With free whitespace, a weak model can pad until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def build_grammar(
    tokenizer: Tokenizer,
    constraint: Constraint | None,
    conversation: Conversation | None = None,
    tool_format: ToolFormat | None = None,
    in_reasoning: bool = False,
) -> str | None:
    """None if the reply is free. With tools that are not required, a call also meets `constraint`."""
    required = conversation is not None and conversation.tool_required
    if constraint is None and not required:
        return None
    if constraint and constraint.kind == "lark":
        return constraint.value

    rules = {}
    if constraint and not required:
        rules["answer"] = _answer(constraint)
    options = list(rules)
    if conversation and tool_format:
        rules |= _call_rules(tokenizer, conversation, tool_format)
        options.append("calls")
    rules["start"] = " | ".join(options)
    if in_reasoning:  # the model has been made to think, so it may finish first
        close = _marker(tokenizer, "</think>")
        if close.startswith('"'):
            rules["thought[lazy]"] = r"/(.|\n)*<\/think>/"
        else:
            rules["thought"] = rf"/(.|\n)*/ {close}"
        rules["start"] = rf"thought /\n{{0,2}}/ ({rules['start']})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _answer(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return _json(constraint.value)
    if constraint.kind == "choice":
        return " | ".join(map(_literal, constraint.value))
    return _regex(constraint.value)


def _call_rules(
    tokenizer: Tokenizer, conversation: Conversation, tool_format: ToolFormat
) -> dict[str, str]:
    rules, calls = {}, []
    for index, function in enumerate(tool["function"] for tool in conversation.tools):
        name = function["name"]
        schema = function.get("parameters") or {"properties": {}}
        # Without this a model may invent arguments, which the function would not take.
        closed = {"additionalProperties": False} if "properties" in schema else {}
        rules[f"arguments_{index}"] = _json({"type": "object", **closed, **schema})
        if tool_format == "mistral_args":
            calls.append(f"{_literal(name)} {_marker(tokenizer, '[ARGS]')} arguments_{index}")
        else:
            key = "parameters" if tool_format == "llama3" else "arguments"
            opening = f'{{"name": {json.dumps(name)}, "{key}": '
            calls.append(f'{_literal(opening)} arguments_{index} "}}"')
    rules["call"] = " | ".join(calls)

    def repeated(item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if conversation.parallel_tool_calls else item

    if tool_format == "hermes":
        opens, closes = _marker(tokenizer, "<tool_call>"), _marker(tokenizer, "</tool_call>")
        rules["calls"] = repeated(rf'{opens} "\n" call "\n" {closes}', r'"\n"')
    elif tool_format == "llama3":
        rules["calls"] = repeated("call", '"; "')
    elif tool_format == "mistral":
        listed = repeated("call", '", "')
        rules["calls"] = f'{_marker(tokenizer, "[TOOL_CALLS]")} " "? "[" {listed} "]"'
    else:
        rules["calls"] = repeated(f"{_marker(tokenizer, '[TOOL_CALLS]')} call", "")
    return rules


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """Escape what would end a /regex/ early. The whole reply is matched, so anchors can go."""
    pattern = pattern.removeprefix("^")
    escaped, after_backslash = [], False
    for char in pattern:
        text = {"/": "/", "\n": "n", "\r": "r"}.get(char)
        escaped.append(("\\" * (not after_backslash) + text) if text else char)
        anchor = char == "$" and not after_backslash
        after_backslash = char == "\\" and not after_backslash
    if pattern and anchor:
        escaped.pop()
    return f"/(?:{''.join(escaped)})/"


def _marker(tokenizer: Tokenizer, text: str) -> str:
    """llguidance matches an added token by its id only, never by its text."""
    ids = [token for token in tokenizer.encode(text) if tokenizer.piece(token).strip()]
    return f"<[{ids[0]}]>" if len(ids) == 1 else _literal(text)
