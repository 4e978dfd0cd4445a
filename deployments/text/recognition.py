"""Finds a template's reply format: reads the tags from sample replies, and then reads those back.

A template that lists tools but renders no calls is known by what its tool prompt asks for.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from deployments.protocol.messages import ReplyEvent
from deployments.text import call_history
from deployments.text.call_history import Fit
from deployments.text.call_tags import CallWriter, Unreadable, read_layout
from deployments.text.formats import ADDRESSED, GENERIC, TAUGHT
from deployments.text.formats.base import Function, ReplyFormat
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import run_to_end
from deployments.text.formats.tags import TAG
from deployments.text.probe import (
    ANSWER,
    REASONING,
    RESULT,
    SAMPLE_CALL,
    SAMPLE_FUNCTION,
    SAMPLE_TOOL,
    Probe,
    answering,
    calling,
    result,
    without_start,
)
from deployments.text.prose_tags import read_turn
from deployments.text.renderer import REASONING_KEYS, Renderer

_SAMPLE_ARGUMENTS: tuple[dict[str, object], ...] = (
    {"argument_name": "a < b & c,\nd", "count": 2},
    {},
    {"flag": True, "items": [1.5, "x"], "nested": {"key": "y"}},
)
# What `/health` calls a format that has these texts. Any other is `template`.
_FAMILIES = {
    "qwen_xml": ("<tool_call>", "<function="),
    "glm": ("<tool_call>", "<arg_key>"),
    "hermes": ("\0<tool_call>\0",),
    "gemma4": ("<|tool_call>call:",),
    "lfm2": ("<|tool_call_start|>",),
    "granite": ("<|tool_call|>[",),
    "deepseek_v3": ("<｜tool▁sep｜>", "```json"),
    "deepseek_v3.1": ("<｜tool▁sep｜>",),
    "deepseek_v3.2": ("<｜DSML｜invoke",),
    "kimi": ("<|tool_call_argument_begin|>",),
    "mistral_args": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral": ("[TOOL_CALLS]",),
}


@dataclass(frozen=True)
class ToolSupport:
    format: ReplyFormat = GENERIC
    reason: str | None = None  # why the format is the generic one
    renders_calls: bool = False  # if not, past calls are written into the text
    example: str | None = None  # a call, for a template that lists no tools
    fits: tuple[Fit, ...] = ()  # what past calls need before the template takes them
    misplaces_text: bool = False  # it puts the text beside a call after the results
    thinks: bool = False  # it knows of reasoning


def recognise(probe: Probe, eos_texts: Collection[str]) -> ToolSupport:
    turn = read_turn(probe, eos_texts)
    writer, listed = CallWriter(probe, turn, eos_texts), lists_tools(probe)
    sample, shows_result = probe.reply(SAMPLE_CALL), RESULT in probe.render(SAMPLE_CALL, result())
    generic = ToolSupport(replace(GENERIC, prose=turn.prose), fits=probe.fits, thinks=turn.thinks)

    if SAMPLE_FUNCTION["name"] not in sample:
        for each in TAUGHT if listed and shows_result else ():
            if each.is_taught_by(probe.render(prompt=True)):
                return ToolSupport(replace(each, prose=turn.prose), thinks=turn.thinks)
    elif not shows_result:
        return replace(generic, reason="its chat template does not render a tool's result")
    elif found := _addressed(sample) if listed else None:
        thinks = found.prose.thought[0] in probe.renderer.source
        return ToolSupport(found, renders_calls=True, fits=probe.fits, thinks=thinks)
    elif found := _from_tags(writer):
        text = probe.render({**SAMPLE_CALL, "content": ANSWER}, result())
        return replace(
            generic,
            format=found,
            renders_calls=True,
            example=None if listed else writer.write(SAMPLE_FUNCTION["arguments"]),
            misplaces_text=text.find(ANSWER) > text.find(RESULT),
        )
    if not listed:
        return replace(generic, reason="its chat template takes no tools")
    return replace(generic, reason="the calls that its chat template asks for cannot be read back")


def fitted_probe(renderer: Renderer) -> Probe:
    """With the changes that the template needs to render past calls, and no others."""
    probe, arguments = Probe(renderer), SAMPLE_FUNCTION["arguments"]

    def adding(*fits: Fit) -> Probe:
        return replace(probe, fits=(*probe.fits, *fits))

    def shows_call(probe: Probe) -> bool:
        return SAMPLE_FUNCTION["name"] in probe.reply(SAMPLE_CALL)

    as_text, named = call_history.arguments_as_text, call_history.named_ids
    null = call_history.null_content
    options = [probe, adding(as_text), adding(named), adding(as_text, named), adding(null)]
    if not (found := next(filter(shows_call, options), None)):
        return fitted_to_reasoning(probe)
    probe = found
    if 0 < len(adding(null).reply(SAMPLE_CALL).strip()) < len(probe.reply(SAMPLE_CALL).strip()):
        probe = adding(null)
    if not probe.render(calling(arguments, ids=["call_1"]), result("call_1")):
        probe = adding(call_history.short_ids)
    if "second" not in probe.reply(calling(arguments, {"argument_name": "second"})):
        probe = adding(call_history.one_call_per_turn)
    probe = fitted_to_reasoning(probe)
    if not probe.render({**SAMPLE_CALL, "content": ANSWER, "reasoning_content": "Hm"}):
        probe = adding(call_history.reasoning_in_text)
    return probe


def fitted_to_reasoning(probe: Probe) -> Probe:
    """With the key under which the template looks for a turn's reasoning, if there is any."""
    thought = {"reasoning_content": REASONING}
    for key in REASONING_KEYS:
        fitted = replace(probe, renderer=replace(probe.renderer, reasoning_key=key))
        for turns in ([answering(**thought)], [{**SAMPLE_CALL, **thought}, result()]):
            # A template that knows nothing of parts may still dump them as JSON.
            if re.search(f"(?<!: ['\"]){REASONING}", fitted.render(*turns)):
                return fitted
    return probe


def lists_tools(probe: Probe) -> bool:
    return "argument_name" in probe.render(prompt=True)


def read_whole(reply_format: ReplyFormat, text: str) -> list[ReplyEvent]:
    reply = Reply([SAMPLE_TOOL]).replay(text)
    run_to_end(reply_format.read(reply))
    return reply.events


def calls_in(events: Iterable[ReplyEvent]) -> list[Function]:
    calls, name, arguments = [], "", ""
    for kind, text in events:
        if kind == "call_start":
            name, arguments = text, ""
        elif kind == "arguments":
            arguments += text
        elif kind == "call_end":
            calls.append({"name": name, "arguments": json.loads(arguments)})
    return list(calls)


def _addressed(sample: str) -> ReplyFormat | None:
    return next(
        (f for f in ADDRESSED if calls_in(read_whole(f, sample)) == [SAMPLE_FUNCTION]), None
    )


def _from_tags(writer: CallWriter) -> ReplyFormat | None:
    """The format that the template's calls suggest, if it reads other calls back."""
    try:
        layout = replace(read_layout(writer), prose=writer.turn.prose)
    except Unreadable:
        return None
    # A tag that follows only the last of such calls is where the model stops to wait.
    stop = layout.closer if layout.opens_each_call and TAG.fullmatch(layout.closer.strip()) else ""
    layout = replace(layout, closer=layout.closer.removesuffix(stop))
    for samples in [_SAMPLE_ARGUMENTS] if writer.most_calls > 1 else zip(_SAMPLE_ARGUMENTS):
        events = read_whole(layout, writer.write(*samples).removesuffix(stop))
        if [call["arguments"] for call in calls_in(events)] != list(samples):
            return None
        if any(kind == "content" and text.strip() for kind, text in events):
            return None
    ends = (*layout.end_tokens, *_end_tags(writer, layout, stop))
    return replace(layout, name=_family(layout), end_tokens=ends)


def _end_tags(writer: CallWriter, layout: ReplyFormat, stop: str) -> list[str]:
    """The first tag after an answer, and that after calls. A model's config may lack them."""
    probe, own = writer.probe, "".join((*layout.reply_texts(), *layout.call_texts()))
    if not (stop or writer.turn.end):
        stop = without_start(probe.reply(SAMPLE_CALL, result()), probe.reply(SAMPLE_CALL))
    tags = (TAG.match(text.strip()) for text in (writer.turn.end, stop))
    return [tag[0] for tag in tags if tag and tag[0] not in own]


def _family(layout: ReplyFormat) -> str:
    text = "\0".join(("", layout.opener, *layout.call_texts()))
    known = (name for name, parts in _FAMILIES.items() if all(part in text for part in parts))
    return next(known, layout.name)
