"""Transcription over HTTP, with the official client and a real Whisper."""

import http.client
import re
from itertools import pairwise

import numpy as np
import openai
import pytest

from deployments.protocol.speech import Segment, Transcript
from serve_app.api.audio.output import whole_response
from serve_app.http.upload import MAX_UPLOAD_BYTES
from tests.support.speech import (
    RATE,
    SENTENCES,
    SPOKEN,
    SPOKEN_WORDS,
    clip,
    noise,
    saved,
    silence,
    word_errors,
)

ROUTE = "/v1/audio/transcriptions"


def transcribe(fleet, file=SPOKEN, **options):
    return fleet.openai.audio.transcriptions.create(file=file, model="whisper-1", **options)


def audio_seconds(fleet):
    return fleet.http.get("/usage").json()["models"]["whisper"]["audio_seconds"]


def test_a_clip_is_transcribed_whatever_its_name_and_its_seconds_are_counted(fleet):
    before = audio_seconds(fleet)
    answer = transcribe(fleet, ("note.txt", SPOKEN.read_bytes(), "text/plain"))
    assert SPOKEN_WORDS in answer.text
    assert (answer.usage.type, answer.usage.seconds) == ("duration", 3)
    assert audio_seconds(fleet) == before + 3
    metrics = fleet.http.get("/metrics", headers={"Accept": "text/plain"}).text
    assert f'fleetserve_audio_seconds_total{{client="",model="whisper"}} {before + 3}' in metrics


def test_times_are_right_after_long_silences(fleet):
    parts = [silence(70), clip(1), silence(530), clip(4), silence(40)]
    starts_s = np.cumsum([len(part) for part in parts]) / RATE
    answer = transcribe(
        fleet,
        saved(np.concatenate(parts) + noise(starts_s[-1], 0.003)),
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    assert (answer.language, answer.duration) == ("english", pytest.approx(starts_s[-1], abs=0.01))
    assert word_errors(f"{SENTENCES[1]} {SENTENCES[4]}", answer.text) < 0.3
    first, last = answer.segments
    assert (first.start, first.end) == pytest.approx(starts_s[0:2], abs=0.5)
    assert (last.start, last.end) == pytest.approx(starts_s[2:4], abs=0.5)
    assert " ".join(word.word for word in answer.words) == answer.text
    assert all(a.start <= a.end <= b.start for a, b in pairwise(answer.words))
    young = next(word for word in answer.words if word.word == "young")
    assert young.start - starts_s[0] == pytest.approx(2.05, abs=0.25)


def test_a_stream_joins_to_its_text(fleet):
    file = saved(np.concatenate([clip(1), silence(40), clip(4)]))
    *deltas, done = transcribe(fleet, file, stream=True, language="en-GB", prompt="<|fr|> Austen")
    assert {each.type for each in deltas} == {"transcript.text.delta"} and len(deltas) >= 2
    assert (done.type, done.text) == ("transcript.text.done", "".join(d.delta for d in deltas))
    assert SPOKEN_WORDS in done.text and "himself" in done.text


def test_subtitles_and_a_translation(fleet):
    srt = fleet.openai.audio.translations.create(
        file=SPOKEN, model="whisper", response_format="srt"
    )
    assert re.fullmatch(rf"1\n00:00:00,\d\d\d --> 00:00:0[23],\d\d\d\n.*{SPOKEN_WORDS}.*\n\n", srt)


def test_subtitles_keep_text_as_text():
    parts = [Transcript([Segment(" <b>a</b> &\n\n1 --> {\\an8}", 3599.9996, 3661.5)], "english")]
    srt, vtt = (whole_response(parts, form, False, False).body.decode() for form in ("srt", "vtt"))
    assert srt == "1\n01:00:00,000 --> 01:01:01,500\n‹b›a‹/b› & 1 --› ｛\\an8｝\n\n"
    cue = "01:00:00.000 --> 01:01:01.500\n&lt;b&gt;a&lt;/b&gt; &amp; 1 --&gt; {\\an8}"
    assert vtt == f"WEBVTT\n\n{cue}\n\n"


@pytest.mark.parametrize(("form", "expected"), [("text", ""), ("srt", ""), ("vtt", "WEBVTT\n\n")])
def test_silence_and_hiss_give_no_text(fleet, form, expected):
    for samples in (silence(0.01), silence(45), noise(45, 0.1)):
        assert transcribe(fleet, saved(samples), response_format=form) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"file": b""}, "file: is empty"),
        ({"file": b"<html>Not found</html>"}, "file: is damaged, or is not audio"),
        ({"file": b"", "stream": True}, "file: is empty"),
        ({"language": "klingon"}, "language: this model does not know 'klingon'"),
        ({"temperature": 3}, "temperature: Input should be less"),
        ({"response_format": "diarized_json"}, "response_format: Input should be"),
        ({"timestamp_granularities": ["word"]}, "needs the response_format verbose_json"),
        ({"response_format": "srt", "stream": True}, "stream: needs"),
        ({"include": ["logprobs"]}, "include: is not supported"),
    ],
)
def test_a_bad_request_names_its_cause(fleet, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(fleet, **options)


def test_a_bad_form_names_its_cause(fleet):
    def refusal(**request):
        response = fleet.http.post(ROUTE, **request)
        return response.status_code, response.json()["error"]["message"]

    assert refusal(json={"file": "a.mp3"})[0] == 415
    assert refusal(files={"file": (None, "a.mp3")}) == (
        400,
        "file: is required, as a part with a filename",
    )
    assert refusal(files=[("file", b"a"), ("file", b"b")])[0] == 400
    assert refusal(content=b"junk", headers={"Content-Type": "multipart/form-data"})[0] == 400
    assert "of kind chat" in refusal(files={"file": b"a"}, data={"model": "chat"})[1]


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(fleet):
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port, timeout=60)
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    connection.request(
        "POST", ROUTE, bytes(2**16), headers | {"Content-Length": MAX_UPLOAD_BYTES + 1}
    )
    response = connection.getresponse()
    assert response.status == 413 and str(MAX_UPLOAD_BYTES) in response.read().decode()
    connection.close()
