"""A recording's way through the real ingress and sandbox, to replicas that only echo its times."""

import asyncio
import json
import os
import tempfile
from functools import cache

import numpy as np
import pytest

from deployments.protocol.specs import TranscriptionSpec
from deployments.protocol.speech import Segment, Transcript
from serve_app.routing import recordings
from tests.support.speech import SPOKEN, clip, saved, silence
from tests.support.stand_in_fleet import CountingReplica, model_on, serving, until

WINDOWS = 8
KEY = "sk-4f1d9c0b7a0"


class EchoingReplica(CountingReplica):
    """With `hold_at`, windows from that second on wait."""

    async def transcribe(self, request):
        self.requests.append(request)
        await until(lambda: self.hold_at is None or request.start_s < self.hold_at)
        text = f" {request.start_s // 35:.0f}"
        return Transcript([Segment(text, request.start_s, request.start_s + 1)], "german")


@cache
def long_file():
    return saved(np.tile(np.concatenate([silence(2), clip(1), silence(33)])[: 35 * 16000], WINDOWS))


def whisper(*replicas, **settings):
    return model_on(*replicas, name="whisper", spec_type=TranscriptionSpec, **settings)


def send(http, file, **fields):
    request = http.post(
        "/v1/audio/transcriptions", files={"file": file}, data=fields, headers={"X-API-Key": KEY}
    )
    return asyncio.ensure_future(request)


@pytest.fixture(scope="module", autouse=True)
def sandboxes():
    yield
    recordings._DECODER.close()


@pytest.fixture
def open_files(tmp_path, monkeypatch):
    """The temporary files that this process has open. None of them has a name."""
    (folder := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def count():
        assert not list(folder.iterdir())
        fds = os.scandir("/proc/self/fd")
        return sum(str(folder) in os.path.realpath(fd.path) for fd in fds)

    return count


async def test_a_lost_replica_costs_only_its_windows_and_the_first_language_holds(open_files):
    doomed, other = EchoingReplica("a", hold_at=30), EchoingReplica("b", hold_at=30)
    async with serving(whisper(doomed, other)) as http:
        answer = send(http, long_file())
        await until(lambda: doomed.tasks and len(doomed.requests + other.requests) == WINDOWS)
        assert open_files() == 1  # the samples, and no longer the upload
        doomed.die()
        other.hold_at = None
        assert (await answer).json() == {
            "text": " ".join(map(str, range(WINDOWS))),
            "usage": {"type": "duration", "seconds": 35 * WINDOWS},
        }
        languages = {r.start_s > 30: r.language for r in doomed.requests + other.requests}
        assert languages == {False: None, True: "german"} and open_files() == 0


async def test_a_long_recording_leaves_a_clip_its_turn_and_stops_with_its_client(open_files):
    replica = EchoingReplica("a", slots=2, hold_at=30)
    model = whisper(replica)
    async with serving(model) as http:
        fields = {"files": {"file": long_file()}, "data": {"stream": "true"}}
        async with http.stream("POST", "/v1/audio/transcriptions", **fields) as response:
            lines = response.aiter_lines()
            assert json.loads((await anext(lines)).removeprefix("data: "))["delta"] == "0"
            await until(lambda: len(replica.tasks) == 2)
            short = send(http, SPOKEN.read_bytes())
            await until(lambda: len(model.link._timeouts.calls) == 3)
            replica.hold_at = 60  # one more window of the long one
            assert (await short).json()["text"] == "0"
        await until(lambda: not replica.tasks and not model.in_flight)
        assert len(replica.requests) <= 5 and open_files() == 0


async def test_limits_of_duration_and_of_a_clients_seconds(tmp_path, open_files):
    (keys := tmp_path / "keys").write_text(f"ann: {KEY}\n")
    replica, clients = EchoingReplica("a"), {"ann": {"audio_seconds_per_minute": 10}}
    model = whisper(replica, max_audio_s=60)
    async with serving(model, api_keys_file=str(keys), clients=clients) as http:
        too_long = await send(http, long_file())
        assert too_long.status_code == 413 and "over the limit of 60 s" in too_long.text
        never = await send(http, saved(silence(11)))
        assert never.json()["error"]["code"] == "over_audio_limit" and not replica.requests
        replica.hold_at = 0
        assert (await send(http, saved(silence(9)), deadline_ms=300)).status_code == 504
        replica.hold_at = None
        assert (await send(http, saved(silence(9)))).status_code == 200
        refused = await send(http, saved(silence(9)))
        assert refused.status_code == 429 and "audio_seconds_per_minute" in refused.text
        assert 0 < int(refused.headers["Retry-After"]) <= 48
        usage = (await http.get("/usage", headers={"X-API-Key": KEY})).json()["models"]["whisper"]
        assert (usage["audio_seconds"], usage["requests"], usage["errors"]) == (9, 5, 4)
        assert open_files() == 0


async def test_a_decoder_that_has_died_is_replaced():
    async with serving(whisper(EchoingReplica("a"))) as http:
        assert (await send(http, SPOKEN.read_bytes())).status_code == 200
        for sandbox in recordings._DECODER._idle:
            sandbox.process.kill()
            sandbox.process.wait()
        assert (await send(http, SPOKEN.read_bytes())).status_code == 200
