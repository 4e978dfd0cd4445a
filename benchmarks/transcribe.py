"""Transcription over HTTP against faster-whisper and transformers in process, and an hour of it.

    python -m benchmarks.transcribe peers [--source openai/whisper-base] [--clips 16] [--minutes 10]
    python -m benchmarks.transcribe hour [--source openai/whisper-base]

All run greedily in float32, on every core, and are told the language. The peers get the samples,
and all the clips at once, in batches of 8. Fleetserve gets FLAC files from 8 clients.
"""

import argparse
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from transformers import WhisperTokenizer, pipeline

from benchmarks.speech_samples import CLIP_S, Speech, clips, joined
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
from deployments.protocol.specs import BaseSpec
from deployments.sizing.hardware import cpu_count
from tests.support.fleet import Launched, running_fleet
from tests.support.speech import RATE, SENTENCES, clip, saved, word_errors

CLIENTS = BATCH = 8

Run = Callable[[Sequence[Speech]], Callable[[], list[str]]]
"""Prepares the inputs, and returns the part that is timed."""


def faster_whisper(folder: Path) -> Run:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def convert(target: Path) -> None:
        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(str(folder), copy_files=files).convert(str(target / "model"))

    converted = cached_artifact(Source(folder), "ctranslate2", 1, {}, convert) / "model"
    model = WhisperModel(str(converted), "cpu", compute_type="float32", cpu_threads=cpu_count())
    options = {"language": "en", "beam_size": 1, "temperature": 0, "batch_size": BATCH}

    def transcribe(speeches: Sequence[Speech]) -> list[str]:
        """Clips go in as the given windows of one recording, which is how it batches them."""
        ends_s = np.cumsum([each.duration_s for each in speeches])
        windows = [
            {"start": end_s - each.duration_s, "end": end_s}
            for each, end_s in zip(speeches, ends_s, strict=True)
        ]
        segments, _ = BatchedInferencePipeline(model).transcribe(
            joined(list(speeches)).samples,
            clip_timestamps=windows if len(windows) > 1 else None,
            **options,
        )
        return [each.text for each in segments]

    return lambda speeches: lambda: transcribe(speeches)


def transformers_pipeline(folder: Path) -> Run:
    recognise = pipeline("automatic-speech-recognition", str(folder), device="cpu", dtype="float32")

    def transcribe(speeches: Sequence[Speech]) -> list[str]:
        chunks = {"chunk_length_s": 30, "ignore_warning": True} if len(speeches) == 1 else {}
        options = {"generate_kwargs": {"language": "en", "num_beams": 1}, "batch_size": BATCH}
        found = recognise([each.samples for each in speeches], **chunks, **options)
        return [each["text"] for each in found]

    return lambda speeches: lambda: transcribe(speeches)


def post(fleet: Launched, file: Any, **fields: str) -> dict[str, Any]:
    request = {"files": {"file": file}, "data": {"language": "en", **fields}, "timeout": 3600}
    return fleet.http.post("/v1/audio/transcriptions", **request).raise_for_status().json()


def fleetserve(fleet: Launched) -> Run:
    def prepare(speeches: Sequence[Speech]) -> Callable[[], list[str]]:
        files = [saved(each.samples, "flac", "flac") for each in speeches]

        def transcribe() -> list[str]:
            with ThreadPoolExecutor(CLIENTS) as clients:
                return list(clients.map(lambda file: post(fleet, file)["text"], files))

        return transcribe

    return prepare


@contextmanager
def whisper_fleet(source: str) -> Iterator[Launched]:
    model = {"kind": "transcription", "source": source, "device": "cpu", "replicas": {"max": 1}}
    with running_fleet({"whisper": model}) as fleet:
        yield fleet


def compare(source: str, clip_count: int, minutes: int) -> None:
    folder, spoken = Source.of(BaseSpec(source=source)).fetch(), clips()
    normalise = WhisperTokenizer.from_pretrained(folder).normalize  # spelling and numbers
    workloads = {
        "recorded sentences": [Speech(clip(at), text) for at, text in enumerate(SENTENCES)],
        f"{clip_count} clips": spoken[:clip_count],
        f"{minutes} minutes": [joined(spoken[: minutes * 60 // CLIP_S])],
    }

    def measure(name: str, run: Run) -> None:
        for workload, speeches in workloads.items():  # the first also warms up
            transcribe, whole = run(speeches), joined(speeches)
            started_s = time.perf_counter()
            found = transcribe()
            rate = whole.duration_s / (time.perf_counter() - started_s)
            errors = word_errors(normalise(whole.text), normalise(" ".join(found)))
            words = f"{errors:.2%} errors in {len(whole.text.split())} words"
            print(f"{name}, {workload}: {rate:.1f} audio s/s, {words}", flush=True)

    with whisper_fleet(source) as fleet:
        measure("Fleetserve", fleetserve(fleet))
    measure("faster-whisper", faster_whisper(folder))
    measure("transformers", transformers_pipeline(folder))


@contextmanager
def peak_megabytes(fleet: Launched) -> Iterator[Counter[str]]:
    """The resident memory of the replica, the ingress and its decoders, ten times a second."""
    replica, ingress = (psutil.Process(fleet.pids(name)[0]) for name in ("whisper", "ingress"))
    parts = {"replica": [replica], "ingress": [ingress], "decoder": ingress.children()}
    peaks, is_done = Counter[str](), threading.Event()

    def watch() -> None:
        while not is_done.wait(0.1):
            for name, processes in parts.items():
                with suppress(psutil.Error):
                    size_bytes = sum(each.memory_info().rss for each in processes)
                    peaks[name] = max(peaks[name], round(size_bytes / 1e6))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(watch)
        try:
            yield peaks
        finally:
            is_done.set()


def hour(source: str) -> None:
    """Both recordings repeat the same six minutes, so their last words should end alike."""
    spoken = clips()
    six_minutes, short = joined(spoken[: 360 // CLIP_S]), saved(spoken[-1].samples)
    with whisper_fleet(source) as fleet:
        post(fleet, short)
        replica = psutil.Process(fleet.pids("whisper")[0])
        for repeats in (1, 10):
            speech = joined([six_minutes] * repeats)
            file = saved(speech.samples)
            with peak_megabytes(fleet) as peaks:
                started_s, cpu_s = time.perf_counter(), sum(replica.cpu_times()[:2])
                answer = post(fleet, file, response_format="verbose_json")
                elapsed_s = time.perf_counter() - started_s
                cpu_s = sum(replica.cpu_times()[:2]) - cpu_s
            end_s = np.flatnonzero(np.abs(speech.samples) > 0.02)[-1] / RATE
            errors = word_errors(speech.text, answer["text"])
            print(
                f"{6 * repeats} minutes, {len(file) / 1e6:.0f} MB: {elapsed_s:.1f} s, "
                f"{cpu_s:.0f} s of the replica's CPU, "
                f"peak MB {dict(peaks)}, {errors:.2%} word errors, "
                f"last segment ends {answer['segments'][-1]['end'] - end_s:+.2f} s from its sound",
                flush=True,
            )
        with ThreadPoolExecutor(1) as client:
            times_s = []
            for is_busy in (False, True):
                if is_busy:
                    client.submit(post, fleet, saved(joined(spoken[:15]).samples))
                    time.sleep(1)
                started_s = time.perf_counter()
                post(fleet, short)
                times_s.append(time.perf_counter() - started_s)
        print("A clip alone: {:.1f} s. Beside a long recording: {:.1f} s".format(*times_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["peers", "hour"])
    parser.add_argument("--source", default="openai/whisper-base")
    parser.add_argument("--clips", type=int, default=16)
    parser.add_argument("--minutes", type=int, default=10)
    options = parser.parse_args()
    if options.row == "peers":
        compare(options.source, options.clips, options.minutes)
    else:
        hour(options.source)


if __name__ == "__main__":
    main()
