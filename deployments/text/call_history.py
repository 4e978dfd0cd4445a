"""Puts past calls into the forms that some templates insist on. `recognition` finds which."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence

from deployments.text.formats.base import Message
from deployments.text.formats.tags import CALL_ID

Messages = Sequence[Message]
Fit = Callable[[Messages], Messages]


def fitted(messages: Messages, fits: Iterable[Fit]) -> Messages:
    for fit in fits:
        messages = fit(messages)
    return messages


def with_function(call: Message, **changes: object) -> Message:
    return {**call, "function": {**call["function"], **changes}}


def each_call(messages: Messages, change: Callable[[Message], Message]) -> Messages:
    return [
        {**m, "tool_calls": list(map(change, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]


def arguments_as_text(messages: Messages) -> Messages:
    def as_text(call: Message) -> Message:
        if isinstance(arguments := call["function"]["arguments"], str):
            return call
        return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))

    return each_call(messages, as_text)


def null_content(messages: Messages) -> Messages:
    """For a template that renders empty content beside calls as a turn of its own."""
    return [{**m, "content": m["content"] or None} if m.get("tool_calls") else m for m in messages]


def short_ids(messages: Messages) -> Messages:
    """For a template that refuses an id that is not nine letters or digits."""

    def short(call_id: str) -> str:
        is_short = re.fullmatch(CALL_ID, call_id)
        return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return [
        {**m, "tool_call_id": short(m.get("tool_call_id", ""))} if m["role"] == "tool" else m
        for m in each_call(messages, lambda call: {**call, "id": short(call.get("id", ""))})
    ]


def named_ids(messages: Messages) -> Messages:
    """For a template that writes a call's id in its name's place: `functions.NAME:INDEX`."""
    ids: dict[str, str] = {}
    turns, count = [], 0
    for message in map(dict, messages):
        if calls := [dict(call) for call in message.get("tool_calls") or ()]:
            for call in calls:
                own = f"functions.{call['function']['name']}:{count}"
                ids[call.get("id", "")], call["id"], count = own, own, count + 1
            message["tool_calls"] = calls
        elif (call_id := message.get("tool_call_id")) in ids:
            message["tool_call_id"] = ids[call_id]
        turns.append(message)
    return turns


def reasoning_in_text(messages: Messages) -> Messages:
    """For a template that takes either text or reasoning beside a call."""
    turns = [dict(message) for message in messages]
    for turn in turns:
        if turn.get("tool_calls") and turn["content"] and "reasoning_content" in turn:
            turn["content"] = f"{turn.pop('reasoning_content')}\n\n{turn['content']}"
    return turns


def one_call_per_turn(messages: Messages) -> Messages:
    """Each call in an assistant turn of its own, followed by its result."""
    turns: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            turns.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at].get("tool_call_id", ""), []).append(messages[at])
            at += 1
        for call in calls:
            turns.append({**message, "tool_calls": [call]})
            turns += [own.pop(0)] if (own := results.get(call.get("id", ""))) else []
            message = {"role": "assistant", "content": ""}
        turns += [result for unmatched in results.values() for result in unmatched]
    return turns
