"""Reads from a template how calls are written: the fixed text around a sample's known parts.

That text is divided by comparison. What comes both before the next argument and before the end of
the calls, for one, closes a value. The result is a guess, which `recognition` tries.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from deployments.text.call_history import one_call_per_turn
from deployments.text.formats.base import ReplyFormat
from deployments.text.formats.json_calls import BareJson, JsonCalls
from deployments.text.formats.members import Around, Members
from deployments.text.formats.named_calls import NamedCalls
from deployments.text.formats.stream import Malformed, TextStream, run_to_end
from deployments.text.formats.tags import (
    ID_SLOT,
    INDEX_SLOT,
    KEY_SLOT,
    NAME_SLOT,
    common_prefix,
    common_suffix,
    first_word,
    through_first_tag,
    through_last_tag,
)
from deployments.text.formats.values import QUOTES, read_value
from deployments.text.probe import CALL_IDS, SAMPLE_FUNCTION, Probe, calling
from deployments.text.prose_tags import Turn, split_at_eos

F = TypeVar("F", bound=ReplyFormat)

_NAME = SAMPLE_FUNCTION["name"]
_NUMBER = 4711
_FIRST, _LAST = "key_a", "key_z"
_ARGUMENTS = {_LAST: _NUMBER, _FIRST: _NUMBER}  # out of order, to see whether it sorts them
_KEY = f"(?:{_FIRST}|{_LAST})"
_VALUES = {  # a value of each type, and how it may be written
    "string": ("Words", "Words"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    "object": ({"inner": _NUMBER}, rf"\{{[^{{}}]*{_NUMBER}\s*\}}"),
}


class Unreadable(Exception):
    """The template's calls have no layout that is known."""


@dataclass(frozen=True)
class CallWriter:
    probe: Probe
    turn: Turn
    eos_texts: Collection[str]

    def write(self, *arguments: Mapping[str, Any]) -> str:
        """Calls as the template renders them, without the rest of their turn."""
        prose = self.turn.prose
        opener, closer = prose.thought
        text = self.probe.reply(calling(*arguments), thought_open=opener)
        start, name, rest = text.partition(_NAME)
        start = start.rpartition(closer)[2].lstrip()
        for tag in (opener, prose.answer_open, prose.answer_close):
            start = start.removeprefix(tag).lstrip()
        rest = split_at_eos(rest, self.eos_texts)[0].rstrip().removesuffix(self.turn.end)
        return start + name + rest.rstrip().removesuffix(prose.trailer).rstrip()

    @property
    def most_calls(self) -> int:
        return 1 if one_call_per_turn in self.probe.fits else len(CALL_IDS)


def read_layout(writer: CallWriter) -> ReplyFormat:
    text = writer.write(*[_ARGUMENTS] * min(2, writer.most_calls))
    objects = list(_objects(text))
    if calls := [each for each in objects if _keys_of_call(each[2])]:
        name_key, arguments_key = _keys_of_call(calls[0][2])
        lead, between, tail = _outside(text, calls)
        if not lead:
            return BareJson(name_key=name_key, arguments_key=arguments_key)
        layout = JsonCalls(name_key=name_key, arguments_key=arguments_key)
        return _framed(layout, lead, between, tail)
    if spans := [each for each in objects if each[2] == _ARGUMENTS]:
        start, between, tail = _outside(text, spans)
        lead, after_name, between = _around_name(start, between)
        return _framed(NamedCalls(after_name=after_name), lead, between, tail)
    return _read_members(writer, text)


def _read_members(writer: CallWriter, text: str) -> ReplyFormat:
    first, last = sorted(_ARGUMENTS, key=text.find)
    call = rf"{first}(.*?){_NUMBER}(.*?){last}.*?{_NUMBER}"
    if not (found := list(re.finditer(call, text, re.DOTALL))):
        raise Unreadable
    start, between, tail = _outside(text, [(*each.span(), None) for each in found])
    before, link = map(_with_slots, found[0].groups())
    after = through_last_tag(common_prefix(link, tail))
    link, tail = link.removeprefix(after), tail.removeprefix(after)
    lead, after_name, between = _around_name(start, between and between.removeprefix(after))
    key_open = common_suffix(after_name, link)
    members = Members(
        key_open=key_open,
        values=(Around("number", before, after),),
        separator=link.removesuffix(key_open),
        closer="",
        sorts=first == _FIRST,
    )
    layout = _framed(NamedCalls(after_name=after_name.removesuffix(key_open)), lead, between, tail)
    members, ending = _with_values(writer, members), layout.after_call
    bracket = re.match(r"\s*[)}\]]", ending) if members.quote else None
    if not (closer := bracket[0] if bracket else through_first_tag(ending)).strip():
        raise Unreadable  # a call that is cut short would look whole
    members = replace(members, closer=closer)
    return replace(layout, members=members, after_call=ending.removeprefix(closer))


def _with_values(writer: CallWriter, members: Members) -> Members:
    """With the way in which it writes the types other than numbers."""
    (number,), link = members.values, members.separator + members.key_open
    values, item = {"number": number}, ""
    for name, (value, pattern) in _VALUES.items():
        text = writer.write({_FIRST: value, _LAST: _NUMBER}).partition(_FIRST)[2]
        text = text.partition(_LAST)[0]
        if found := re.fullmatch(f"(.*)(?:{pattern})(.*)", text, re.DOTALL):
            before, after = map(_with_slots, found.groups())
            values[name] = Around(name, before, after.removesuffix(link))
        elif name == "array":
            tagged = re.match(rf"{re.escape(number.before + members.key_open)}(\w+)", text)
            item = tagged[1] if tagged else ""
    if not (string := values.get("string")):
        raise Unreadable
    quote = string.before.removeprefix(number.before)
    if quote and string == ("string", number.before + quote, quote + number.after):
        return replace(members, quote='"' if quote in QUOTES else quote)
    if not all(each.after for each in values.values()):
        raise Unreadable
    others = (each for each in values.values() if each[1:] != number[1:])
    return replace(members, values=(number, *others), item=item)


def _framed(layout: F, lead: str, between: str | None, tail: str) -> F:
    """With the text before the first call, between two, and after the last."""
    if not (opener := first_word(lead)):
        raise Unreadable
    if between is None:  # one call in a turn
        between = f"{tail}\n{lead}"
    after_call = common_prefix(between, tail)
    if between.endswith(lead):
        after_call = after_call[: len(between) - len(lead)]
    after_call = through_last_tag(after_call) if after_call != tail else tail
    return replace(
        layout,
        opener=opener,
        lead=lead.removeprefix(opener),
        after_call=after_call,
        separator=between.removeprefix(after_call),
        closer=tail.removeprefix(after_call),
    )


def _around_name(start: str, between: str | None) -> tuple[str, str, str | None]:
    """The text before the first name, after a name, and before the second."""
    lead, found, after_name = start.partition(NAME_SLOT)
    if not found:
        raise Unreadable
    return lead, after_name, between and between.removesuffix(NAME_SLOT + after_name)


def _outside(text: str, spans: list[tuple[int, int, Any]]) -> tuple[str, str | None, str]:
    """The text before the first span, between two if there are two, and after the last."""
    between = _with_slots(text[spans[0][1] : spans[1][0]]) if len(spans) > 1 else None
    return _with_slots(text[: spans[0][0]]), between, _with_slots(text[spans[-1][1] :])


def _with_slots(text: str) -> str:
    text = re.sub("|".join(CALL_IDS), ID_SLOT, text.replace(_NAME, NAME_SLOT))
    return re.sub(r"\b\d+\b", INDEX_SLOT, re.sub(_KEY, KEY_SLOT, text))


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each object with quoted keys, in JSON or Python: its start, its end and its value."""
    for brace in re.finditer(r"""\{(?=\s*["'])""", text):
        stream, parts = TextStream(text[brace.start() :], ended=True), list[str]()
        try:
            run_to_end(read_value(stream, parts.append))
        except Malformed:
            continue
        yield brace.start(), len(text) - len(stream.unread), json.loads("".join(parts))


def _keys_of_call(value: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys of the name and of the arguments, if this object is a call."""
    names = [key for key, each in value.items() if each == _NAME]
    arguments = [key for key, each in value.items() if _FIRST in str(each)]
    return (names[0], arguments[0]) if names and arguments else ()
