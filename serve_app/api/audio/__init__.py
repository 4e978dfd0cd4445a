"""OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`."""

from collections.abc import AsyncIterator
from functools import partial
from typing import IO, Annotated, Literal

from fastapi import Depends, Request, Response
from pydantic import ConfigDict, Field

from deployments.errors import InvalidRequest
from deployments.protocol.speech import TranscribeRequest
from serve_app.api.audio.output import ResponseFormat, events, whole_response
from serve_app.http import unsupported
from serve_app.http.dialect import dialect, model_for, with_fallback
from serve_app.http.errors import openai_envelope, openai_error
from serve_app.http.limits import Body
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.http.sse import EventStream, data_frame
from serve_app.http.upload import form_schema, read_upload

routes = dialect("Audio", openai_error)
routes.responses = OPENAI_ERRORS

# A form's values are text.
_UNSUPPORTED = {
    name: unsupported.Refusal(remedy, harmless.__contains__)
    for name, remedy, harmless in (
        ("include", "read avg_logprob in verbose_json", ()),
        ("known_speaker_names", "Whisper does not tell speakers apart", ()),
        ("known_speaker_references", "Whisper does not tell speakers apart", ()),
        ("keywords", "put them in the prompt", ()),
        ("hotwords", "put them in the prompt", ()),
        ("languages", "use language", ()),
        ("to_language", "Whisper translates only into English", ("en",)),
        ("use_beam_search", "the search is greedy", ("false", "False")),
    )
}


class AudioFields(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    language: str | None = Field(None, max_length=64)
    """That of the speech, such as `de`. By default it is detected."""
    prompt: str = ""
    """Text that the speech follows, for its names and its style. Its last 223 tokens count."""
    temperature: float = Field(0, ge=0, le=1)
    response_format: ResponseFormat = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    """With `verbose_json`, which always has segments."""
    stream: bool = False
    """Events with the text, for `json` and `text`."""


async def _form(request: Request) -> AsyncIterator[tuple[IO[bytes], AudioFields]]:
    """It is read once and kept until the response has ended, since a route may fall back."""
    upload, fields = await read_upload(request, AudioFields)
    with upload.file:
        yield upload.file, fields


Form = Annotated[tuple[IO[bytes], AudioFields], Depends(_form)]


@routes.post(
    "/v1/audio/transcriptions",
    summary="Turn speech into text",
    openapi_extra=form_schema(AudioFields),
)
async def transcriptions(request: Request, form: Form) -> Response:
    return await with_fallback(partial(_answer, request, *form, translate=False))


@routes.post(
    "/v1/audio/translations",
    summary="Turn speech into English text",
    openapi_extra=form_schema(AudioFields),
)
async def translations(request: Request, form: Form) -> Response:
    return await with_fallback(partial(_answer, request, *form, translate=True))


async def _answer(
    request: Request, upload: IO[bytes], fields: AudioFields, translate: bool
) -> Response:
    _check(fields)
    call = TranscribeRequest(
        translate=translate,
        language=None if fields.language == "auto" else fields.language,
        prompt=fields.prompt,
        temperature=fields.temperature,
        word_times="word" in fields.timestamp_granularities,
    )
    model = model_for(request, "transcription", name=fields.model)
    parts = model.transcribe(upload, call, fields.deadline_ms)
    if fields.stream:
        stream = EventStream(events(parts), lambda problem: data_frame(openai_envelope(problem)))
        return await stream.opened()
    whole = [part async for part in parts]
    return whole_response(whole, fields.response_format, translate, call.word_times)


def _check(fields: AudioFields) -> None:
    unsupported.refuse(fields, _UNSUPPORTED)
    if "word" in fields.timestamp_granularities and fields.response_format != "verbose_json":
        raise InvalidRequest("needs the response_format verbose_json", "timestamp_granularities")
    if fields.stream and fields.response_format not in ("json", "text"):
        raise InvalidRequest("needs the response_format json or text", "stream")
