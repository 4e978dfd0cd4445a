"""A transcriber and a classifier on a real Ray: asleep, edited live, abandoned and killed."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from tests.support.fleet import running_fleet, wait_for
from tests.support.speech import SPOKEN, SPOKEN_WORDS, SST2, WHISPER, clip, saved, silence

pytestmark = pytest.mark.slow

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def fleet():
    common = {"sleep_after_s": 1, "replicas": {"max": 1}}
    models = {
        "whisper": {"kind": "transcription", "source": WHISPER, "max_audio_s": 7200} | common,
        "classifier": {"kind": "classifier", "source": SST2} | common,
    }
    with running_fleet(models) as running:
        yield running


def recording(windows):
    return {"file": saved(np.tile(np.concatenate([clip(1), silence(31)]), windows))}


def audio_seconds(fleet):
    return fleet.http.get("/usage").json()["models"]["whisper"]["audio_seconds"]


def test_both_wake_from_sleep(fleet):
    states = lambda: fleet.http.get("/health").json()["models"].values()  # noqa: E731
    wait_for(lambda: all(each["status"] == "asleep" for each in states()))
    assert (
        SPOKEN_WORDS in fleet.http.post(ROUTE, files={"file": SPOKEN.read_bytes()}).json()["text"]
    )
    assert fleet.http.post("/predict", json={"inputs": "Lovely"}).json()[0]["label"] == "POSITIVE"


def test_a_client_that_leaves_stops_its_recording_and_frees_its_files(fleet):
    before, ingress = audio_seconds(fleet), psutil.Process(fleet.pids("ingress")[0])
    with pytest.raises(httpx.ReadTimeout):
        fleet.http.post(ROUTE, files=recording(200), timeout=httpx.Timeout(60, read=5))
    wait_for(lambda: not fleet.load("whisper")["in_flight"])
    assert audio_seconds(fleet) - before < 100 * 34
    with os.scandir(f"/proc/{ingress.pid}/fd") as fds:
        assert not [fd for fd in fds if "/#" in os.path.realpath(fd.path)]  # a file with no name


def test_a_recording_outlives_its_replica(fleet):
    before, [pid] = audio_seconds(fleet), fleet.pids("whisper")
    with ThreadPoolExecutor(1) as client:
        answer = client.submit(fleet.http.post, ROUTE, files=recording(10))
        wait_for(lambda: audio_seconds(fleet) > before)
        os.kill(pid, signal.SIGKILL)
        assert answer.result().json()["text"].count(SPOKEN_WORDS) == 10
    assert audio_seconds(fleet) - before == 340 and fleet.pids("whisper") != [pid]


def test_its_limit_and_its_language_change_in_place(fleet):
    pids, text = fleet.pids("whisper"), fleet.config.read_text()
    fleet.config.write_text(
        text.replace("max_audio_s: 7200", "max_audio_s: 5\n        language: de")
    )
    command = [sys.executable, "-m", "serve_app", "apply", fleet.config, "--port", str(fleet.port)]
    subprocess.run(command, check=True, capture_output=True)
    assert fleet.http.post(ROUTE, files=recording(1)).status_code == 413
    fields = {"files": {"file": saved(silence(1))}, "data": {"response_format": "verbose_json"}}
    wait_for(lambda: fleet.http.post(ROUTE, **fields).json()["language"] == "german")
    assert fleet.pids("whisper") == pids
