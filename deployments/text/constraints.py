"""Writes the grammar, in llguidance's Lark syntax, for a constraint and for enforced tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from deployments.engine.interfaces import Tokenizer
from deployments.protocol import Constraint, Conversation, ToolFormat

# With free whitespace, a weak model can pad until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_ANY_TEXT = r"/(.|\n)*/"
_OPENERS: dict[ToolFormat, str] = {
    "hermes": "<tool_call>",
    "llama3": "",
    "mistral": "[TOOL_CALLS]",
    "mistral_args": "[TOOL_CALLS]",
}

Rules = dict[str, str]


def build_grammar(
    tokenizer: Tokenizer,
    constraint: Constraint | None,
    conversation: Conversation | None = None,
    tool_format: ToolFormat | None = None,
    in_reasoning: bool = False,
) -> str | None:
    """None if the reply is free. With tools that are not required, a call also meets `constraint`.

    A strict tool leaves prose free, and holds only the calls to their schemas.
    """
    if constraint and constraint.kind == "lark":
        return constraint.value
    conversation = conversation or Conversation([])
    strict = any(tool["function"].get("strict") for tool in conversation.tools)
    if not (constraint or conversation.tool_required or strict):
        return None

    rules: Rules = {"GAP": r"/\n\n?/"}
    options = []
    if tool_format:
        rules |= _call_rules(tokenizer, conversation, tool_format)
        options.append(f"{_marker(tokenizer, _OPENERS[tool_format])} calls")
    if constraint and not conversation.tool_required:
        options.append(_answer(constraint))
    elif tool_format and not conversation.tool_required:
        rules |= _prose_rules(tokenizer, _OPENERS[tool_format])
        options = ["free"]
        # Free text cannot hold an added token, so a model that thinks unasked needs a way in.
        if not in_reasoning and (think := _marker(tokenizer, "<think>")).startswith("<["):
            rules |= _text_through("thought", "</think>", tokenizer)
            options.append(f"{think} thought free")
    rules["start"] = " | ".join(options)
    if in_reasoning:  # the model has been made to think, so it may finish first
        rules |= _text_through("thought", "</think>", tokenizer)
        rules["start"] = f"thought GAP? ({rules['start']})"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _answer(constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return _json(constraint.value)
    if constraint.kind == "choice":
        return " | ".join(map(_literal, constraint.value))
    return _regex(constraint.value)


def _call_rules(tokenizer: Tokenizer, conversation: Conversation, tool_format: ToolFormat) -> Rules:
    """`calls` is all that follows the format's opener."""
    rules, calls = {}, []
    for index, function in enumerate(tool["function"] for tool in conversation.tools):
        name = function["name"]
        rules[f"arguments_{index}"] = _arguments(function.get("parameters") or {"properties": {}})
        if tool_format == "mistral_args":
            calls.append(f"{_literal(name)} {_marker(tokenizer, '[ARGS]')} arguments_{index}")
        else:
            key = '"parameters"' if tool_format == "llama3" else '"arguments"'
            # In JSON's own lexemes: the lexer is greedy, and a JSON answer may start the same way.
            opening = map(_literal, ["{", '"name"', ": ", _literal(name), ", ", key, ": "])
            calls.append(f'{" ".join(opening)} arguments_{index} "}}"')
    rules["call"] = " | ".join(calls)

    def repeated(item: str, separator: str) -> str:
        return f"{item} ({separator} {item})*" if conversation.parallel_tool_calls else item

    if tool_format == "hermes":
        opens, closes = _marker(tokenizer, "<tool_call>"), _marker(tokenizer, "</tool_call>")
        rules["calls"] = repeated(rf'"\n" call "\n" {closes}', rf'"\n" {opens}')
    elif tool_format == "llama3":
        rules["calls"] = repeated("call", '"; "')
    elif tool_format == "mistral":
        rules["calls"] = '" "? "[" ' + repeated("call", '", "') + ' "]"'
    else:
        rules["calls"] = repeated("call", _marker(tokenizer, "[TOOL_CALLS]"))
    return rules


def _arguments(schema: Mapping[str, Any]) -> str:
    # Left open, a model may invent arguments that the function would not take.
    lists_all = "properties" in schema and not _COMBINERS & schema.keys()
    return _json({"type": "object", "additionalProperties": not lists_all, **schema})


def _prose_rules(tokenizer: Tokenizer, opener: str) -> Rules:
    """`free` is prose, calls, or prose and then calls."""
    if not opener:  # only a reply that starts as JSON is read as a call
        return {"free": r"GAP? calls | /\s*[^\s{](.|\n)*/"}
    prose = {"free": "lead calls | PROSE", "PROSE": _text_without(opener)}
    return prose | _text_through("lead", opener, tokenizer)


def _text_through(name: str, marker: str, tokenizer: Tokenizer) -> Rules:
    """Rules for any text, up to and including the first `marker`."""
    end = _marker(tokenizer, marker)
    if not end.startswith("<["):
        return {f"{name}[lazy]": f"{_ANY_TEXT} {end}"}
    # Spelled out, the marker would count for the reply's parser and not for the grammar.
    return {name: f"{name.upper()} {end}", name.upper(): _text_without(marker)}


def _text_without(marker: str) -> str:
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})"


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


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
    if not text:
        return ""
    ids = [token for token in tokenizer.encode(text) if tokenizer.piece(token).strip()]
    return f"<[{ids[0]}]>" if len(ids) == 1 else _literal(text)
