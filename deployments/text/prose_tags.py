"""Reads from a template the tags around reasoning and an answer, and how the model's turn ends."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from deployments.text.formats.base import THINK, Prose
from deployments.text.formats.tags import TAG, WORDED_TAG, through_first_tag
from deployments.text.probe import (
    ANSWER,
    ASKING,
    REASONING,
    SAMPLE_CALL,
    Probe,
    answering,
    result,
    without_start,
)
from deployments.text.renderer import THINKING_OFF

_ABOUT_THINKING = re.compile(r"\W*(\w+\W)?(think|thinking|thought|reasoning)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Turn:
    """How a template lays out an assistant's turn, but for its calls."""

    prose: Prose
    thinks: bool  # the template knows of reasoning
    end: str  # what follows the turn, from the token that ends it


def read_turn(probe: Probe, eos_texts: Collection[str]) -> Turn:
    found, answer_open = _rendered_thought(probe)
    found = found or _mentioned_thought(probe)
    opener, closer = thought = found or THINK
    start, shown, tail = probe.reply(answering(), thought_open=opener).partition(ANSWER)
    if not shown:
        return Turn(Prose(thought), bool(found), "")
    if probe.render(prompt=True) == probe.render():  # with no header, the model writes its own
        answer_open = ""
    elif answer_open is None:
        answer_open = start.rpartition(closer)[2].strip().removeprefix(opener)
    tail, end = split_at_eos(tail, eos_texts)
    answer_close = through_first_tag(tail) if answer_open and (end or TAG.search(tail)) else ""
    trailer = tail.removeprefix(answer_close)
    if not end:
        at = max((tag.start() for tag in TAG.finditer(trailer)), default=0)
        trailer, end = trailer[:at], trailer[at:]
    closes_unopened = start.lstrip().startswith(closer)
    trailer = trailer.strip() if TAG.search(trailer) else ""
    prose = Prose(thought, closes_unopened, answer_open, answer_close.strip(), trailer)
    return Turn(prose, bool(found), end.strip())


def split_at_eos(text: str, eos_texts: Collection[str]) -> tuple[str, str]:
    at = min((text.index(eos) for eos in eos_texts if eos in text), default=len(text))
    return text[:at], text[at:]


def _rendered_thought(probe: Probe) -> tuple[tuple[str, str] | None, str | None]:
    """The tags around a turn's reasoning, and what then opens the answer if that is rendered."""
    calling = {**SAMPLE_CALL, "reasoning_content": REASONING}
    for turns in ([answering(reasoning_content=REASONING)], [calling, result()]):
        before, shown, after = probe.after_question(*turns).partition(REASONING)
        between, has_answer, _ = after.partition(ANSWER)
        if not (shown and (between := between.strip()) and (opener := _opener(probe, before))):
            continue
        if not has_answer:
            return (opener, through_first_tag(between)), None
        direct = probe.reply(answering(), thought_open=opener, variables=THINKING_OFF)
        closer = between.removesuffix(direct.partition(ANSWER)[0].strip()).strip()
        if closer in ("", between):
            closer = through_first_tag(between)
        return (opener, closer), between.removeprefix(closer).strip()
    return None, None


def _opener(probe: Probe, before: str) -> str:
    """What comes before the reasoning, and is no part of the header that every turn has."""
    headers = [
        probe.after_question(prompt=True),
        probe.after_question(answering(), ASKING).partition(ANSWER)[0],
    ]
    rests = [without_start(before, header).strip() for header in headers if header]
    if opener := max(rests, key=len, default=""):
        return opener
    tags = [tag.start() for tag in WORDED_TAG.finditer(before)]
    return before[tags[-1] :].strip() if tags else "".join(before.split()[-1:])


def _mentioned_thought(probe: Probe) -> tuple[str, str] | None:
    """For a template that renders no reasoning, but opens it, cuts it out or asks for it."""
    source = probe.renderer.source
    if any(tag in source for tag in THINK):
        return THINK
    past = probe.after_question(answering(), ASKING).partition(ANSWER)[0]
    on = without_start(probe.after_question(prompt=True), past)
    off = probe.after_question(prompt=True, variables=THINKING_OFF)
    if past and len(empty := TAG.findall(without_start(off, past))) == 2 and past in off:
        return empty[0], empty[1]
    for tag in dict.fromkeys(TAG.findall(source)):
        opener = tag.replace("/", "", 1)
        closer = tag if "/" in tag else re.sub(r"(?=\w)", "/", tag, count=1)
        text = probe.render(answering(content=opener + REASONING + closer + ANSWER), ASKING)
        is_cut = ANSWER in text and REASONING not in text
        if is_cut or on.strip() == opener or (closer == tag and _ABOUT_THINKING.fullmatch(tag)):
            return opener, closer
    return None
