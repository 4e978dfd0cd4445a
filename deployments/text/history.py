"""Rearranges a conversation that a template would refuse, or of which it would drop some text.

The template is tried on an outline, in which a number stands for each text. The repairs are those
without which it raises or a number goes missing, so a conversation that it takes stays as it is.
No repair moves a later text to the top, since that would change the prefix that is cached.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from deployments.text.call_history import Fit, Messages, each_call, fitted, with_function
from deployments.text.formats.base import Message
from deployments.text.recognition import ToolSupport
from deployments.text.renderer import Refusal
from deployments.text.tools import results_as_text

Render = Callable[[Messages], str]

_TAG = str(10**6 + secrets.randbelow(9 * 10**6))  # digits pass any template filter
_NUMBERED = re.compile(rf"{_TAG}(\d{{6}})")
_PREFACE = str(secrets.randbits(64))
_PREFACED = re.compile(rf"{_PREFACE}_(\d+)_")


def render_whole(messages: Messages, render: Render, support: ToolSupport) -> str:
    """The rendering with every text in it. Raises the template's Refusal if no repair helps."""
    outline, fields = _outline(messages)
    prefaces = _tag_prefaces if support.format.calls_follow_text else _split_prefaces
    merges: list[Fit] = [
        _merge_opening_system,
        _later_system_as_text,
        _wrap_arguments,
        _orphan_results_as_text,
        _merge_neighbours,
    ]
    # After the results, that text would end the turn that the model should go on with.
    needed = [prefaces] if support.misplaces_text and messages[-1]["role"] == "tool" else []

    def repaired(messages: Messages, repairs: Sequence[Fit]) -> str:
        messages = fitted(messages, (*repairs, *needed))
        return _move_prefaces(render(messages), messages, support.format.opener)

    def fault(repairs: Sequence[Fit]) -> Refusal | None:
        try:
            text = repaired(outline, repairs)
        except Refusal as refusal:
            return refusal
        shown = set(map(int, _NUMBERED.findall(text)))
        if lost := next((field for at, field in enumerate(fields) if at not in shown), None):
            return Refusal(f"it would leave out {lost}")
        return Refusal("it would move a system message") if _hoists_system(outline, text) else None

    repairs: list[Fit] = []
    if first_fault := fault(repairs):
        for repair in [*merges, prefaces, _fold_system, _alternate]:
            repairs.append(repair)
            if not fault(repairs):
                break
        else:
            raise first_fault
        for tried in reversed(repairs[:-1]):  # the most intrusive first
            if not fault(fewer := [each for each in repairs if each is not tried]):
                repairs = fewer
    return repaired(messages, repairs)


def _outline(messages: Messages) -> tuple[list[Message], list[str]]:
    """Also the field that each number stands for. Templates may drop past reasoning on purpose."""
    fields: list[str] = []

    def number(field: str) -> str:
        fields.append(field)
        return f"{_TAG}{len(fields) - 1:06}"

    outline = [dict(message) for message in messages]
    for message in outline:
        if message["content"]:
            message["content"] = number(f"the text of a {message['role']} message")
        if message.get("reasoning_content"):
            message["reasoning_content"] = "reasoning"
        if calls := message.get("tool_calls"):
            message["tool_calls"] = []
            for call in calls:
                text, given = number("a tool call"), call["function"]["arguments"]
                message["tool_calls"].append(
                    with_function(call, arguments={"a": text} if isinstance(given, dict) else text)
                )
    return list(outline), fields


def _opening_system(messages: Messages) -> int:
    """How many system messages the conversation starts with."""
    return next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))


def _hoists_system(outline: Messages, text: str) -> bool:
    """Whether a system message is rendered before the turns that it follows."""
    turns = [message for message in outline[_opening_system(outline) :] if message["content"]]
    if not any(turn["role"] == "system" for turn in turns[1:]):
        return False
    above = set(_NUMBERED.findall(text.partition(turns[0]["content"])[0]))
    return any(m["role"] == "system" and m["content"][len(_TAG) :] in above for m in turns[1:])


def _merge_opening_system(messages: Messages) -> Messages:
    count = _opening_system(messages)
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def _later_system_as_text(messages: Messages) -> Messages:
    """In its place: at the end of the user's turn or the result before it, or as a user's turn.

    A new user's turn after a result would make many templates drop the reasoning before it.
    """
    count = _opening_system(messages)
    turns = list(messages[:count])
    for is_system, group in groupby(messages[count:], lambda m: m["role"] == "system"):
        if not is_system:
            turns += group
            continue
        before = turns.pop() if turns[-1]["role"] != "assistant" else {"role": "user"}
        turns.append({**before, "content": _joined([before, *group])["content"]})
    return turns


def _wrap_arguments(messages: Messages) -> Messages:
    """Arguments that are not a JSON object, such as those of a call that was cut short."""

    def wrapped(call: Message) -> Message:
        given = call["function"]["arguments"]
        is_object = isinstance(given, Mapping)
        return call if is_object else with_function(call, arguments={"arguments": given})

    return each_call(messages, wrapped)


def _orphan_results_as_text(messages: Messages) -> Messages:
    """Results that answer no call of the turn before, as when a client has cut its history."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run, orphans = list(group), []
        if is_result:
            ids = {call.get("id") for turn in turns[-1:] for call in turn.get("tool_calls", ())}
            orphans = [result for result in run if result.get("tool_call_id") not in ids]
            run = [result for result in run if result.get("tool_call_id") in ids]
        turns += [*run, *results_as_text(orphans)]
    return turns


def _merge_neighbours(messages: Messages) -> Messages:
    """Turns of one role in a row become one. Assistant turns that say nothing go."""
    *earlier, last = messages
    said = [m for m in earlier if m["role"] != "assistant" or m["content"] or m.get("tool_calls")]
    turns: list[Message] = []
    for role, group in groupby([*said, last], lambda message: message["role"]):
        run = list(group)
        turns += run if role == "tool" else [_joined(run)]
    return turns


def _split_prefaces(messages: Messages) -> Messages:
    """The text before a call, in a turn of its own."""
    turns: list[Message] = []
    for message in messages:
        if message["content"] and message.get("tool_calls"):
            turns.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        turns.append(message)
    return turns


def _tag_prefaces(messages: Messages) -> Messages:
    """For a template that drops the text before a call: tag the call's name, to put it back."""
    turns = list(messages)
    for index, message in enumerate(messages):
        if message["content"] and message.get("tool_calls"):
            first, *rest = message["tool_calls"]
            name = f"{_PREFACE}_{index}_{first['function']['name']}"
            calls = [with_function(first, name=name), *rest]
            preface = (index, message["content"])
            turns[index] = {**message, "content": "", "tool_calls": calls, "preface": preface}
    return turns


def _move_prefaces(text: str, messages: Messages, opener: str) -> str:
    prefaces = dict(message["preface"] for message in messages if "preface" in message)
    parts = _PREFACED.split(text)  # text, index, text, ...
    for at in range(1, len(parts), 2):
        preface, parts[at] = prefaces.pop(int(parts[at]), ""), ""
        before, found, after = parts[at - 1].rpartition(opener)
        parts[at - 1] = before + preface + found + after
    return "".join(parts)


def _fold_system(messages: Messages) -> Messages:
    """For a template that has no system role: its text opens the first user turn."""
    if messages[0]["role"] != "system" or len(messages) == 1:
        return messages
    system, first, *rest = messages
    if first["role"] == "user":
        return [_joined([system, first]), *rest]
    return [{**system, "role": "user"}, first, *rest]


def _alternate(messages: Messages) -> Messages:
    """Blank turns, so that users and answers alternate. Calls and their results do not count."""
    turns: list[Message] = []
    expected, other = "user", "assistant"
    for message in messages:
        if message["role"] == other:
            turns.append({"role": expected, "content": " "})
            expected, other = other, expected
        if message["role"] == expected and not message.get("tool_calls"):
            expected, other = other, expected
            message = {**message, "content": message["content"] or " "}
        turns.append(message)
    return turns


def _joined(messages: Messages) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(None, (message.get(key) for message in messages)))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return joined
