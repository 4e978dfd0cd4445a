"""SmolVLM-256M reads pictures: against transformers and llama-server, and beside a text stream.

    python -m benchmarks.images [--only fleetserve transformers llama-server] [--llama-cpp SOURCES]

Every picture is new, and 1024 by 512 pixels. With the default `--longest-edge 1024` it is three
tiles. The model's own setting is 2048, which makes it nine, and takes three times as long.
llama-server needs a build on PATH, and its sources for the converter.
"""

import argparse
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import PIL.Image

from benchmarks.compare.peers import CORES
from benchmarks.compare.process import Command, ServerProcess
from benchmarks.compare.weights import llama_program
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
from serve_app.local.local_ray import HOST, free_port
from tests.support.fleet import running_fleet
from tests.support.pictures import data_url, saved

SOURCE = Source(repo_id="HuggingFaceTB/SmolVLM-256M-Instruct")
CLIENTS, REPLY_TOKENS = 8, 64
QUESTION, SECOND_QUESTION = "Describe this picture.", "Which colours does it have?"
LONG_PROMPT_WORDS = 1500

_seeds = count()


def new_photo() -> bytes:
    blobs = np.random.default_rng(next(_seeds)).integers(256, size=(8, 16, 3), dtype=np.uint8)
    return saved(PIL.Image.fromarray(blobs).resize((1024, 512)), "JPEG")


def with_longest_edge(pixels: int) -> Path:
    def build(out: Path) -> None:
        shutil.copytree(SOURCE.fetch(), out, dirs_exist_ok=True)
        settings = json.loads((file := out / "preprocessor_config.json").read_text())
        file.write_text(json.dumps(settings | {"size": {"longest_edge": pixels}}))

    return cached_artifact(SOURCE, "benchmark", 1, {"longest_edge": pixels}, build)


def timed(work: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        self._http, self._model = httpx.Client(base_url=url, timeout=3600, trust_env=False), model
        self.prompt_tokens = 0

    def ask(self, photo: bytes, question: str = QUESTION, tokens: int = 1) -> None:
        image = {"type": "image_url", "image_url": {"url": data_url(photo, "image/jpeg")}}
        usage = self._post([image, {"type": "text", "text": question}], tokens)
        assert usage["completion_tokens"] == tokens
        self.prompt_tokens = usage["prompt_tokens"]

    def read_long_prompt(self) -> None:
        self._post(f"{next(_seeds)} " + "word " * LONG_PROMPT_WORDS, 1)

    def arrivals_s(self) -> Iterator[float]:
        """Of the tokens of a text stream that does not end."""
        body = self._body("Tell a story.", 3000) | {"stream": True, "temperature": 1}
        with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            yield from (time.perf_counter() for line in lines if line.startswith("data: {"))

    def _post(self, content: object, tokens: int) -> Any:
        response = self._http.post("/v1/chat/completions", json=self._body(content, tokens))
        return response.raise_for_status().json()["usage"]

    def _body(self, content: object, tokens: int) -> dict[str, Any]:
        body = {"model": self._model, "messages": [{"role": "user", "content": content}]}
        return body | {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def longest_pause_s(endpoint: Endpoint, beside: Callable[[], None]) -> float:
    stream = endpoint.arrivals_s()
    arrivals_s = [next(stream) for _ in range(4)][-1:]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(beside)
        while not other.done():
            arrivals_s.append(next(stream))
        other.result()
    stream.close()
    return max(later - earlier for earlier, later in pairwise(arrivals_s))


def measure_server(name: str, endpoint: Endpoint, rounds: int) -> None:
    firsts_s, seconds_s = [], []
    for photo in (new_photo() for _ in range(rounds)):
        firsts_s.append(timed(partial(endpoint.ask, photo)))
        seconds_s.append(timed(partial(endpoint.ask, photo, SECOND_QUESTION)))
    photos = [new_photo() for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        ask = partial(endpoint.ask, tokens=REPLY_TOKENS)
        elapsed_s = timed(lambda: list(pool.map(ask, photos)))
    times_s = f"{statistics.median(firsts_s):.2f} | {statistics.median(seconds_s):.3f}"
    print(
        f"| {name} | {endpoint.prompt_tokens} | {CLIENTS / elapsed_s:.3f} | {times_s} |", flush=True
    )


def fleetserve(folder: Path, args: argparse.Namespace) -> None:
    common = {"kind": "chat", "source": str(folder), "device": "cpu", "replicas": {"max": 1}}
    with running_fleet({dtype: common | {"dtype": dtype} for dtype in args.dtypes}) as fleet:
        for dtype in args.dtypes:
            endpoint = Endpoint(fleet.url, dtype)
            measure_server(f"Fleetserve, {dtype}", endpoint, args.rounds)
            image_s = longest_pause_s(endpoint, partial(endpoint.ask, new_photo()))
            text_s = longest_pause_s(endpoint, endpoint.read_long_prompt)
            args.pauses.append(
                f"| {dtype} | {image_s:.3f} | {text_s:.3f} | {image_s / text_s:.2f} |"
            )


def transformers(folder: Path, args: argparse.Namespace) -> None:
    """All clients as one batch, in float32."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)

    def generate(photos: list[bytes], tokens: int) -> int:
        images = [[PIL.Image.open(io.BytesIO(each))] for each in photos]
        inputs = processor(text=[text] * len(images), images=images, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return inputs["input_ids"].shape[1]

    tokens = generate([new_photo()], 1)
    first_s = timed(partial(generate, [new_photo()], 1))
    elapsed_s = timed(partial(generate, [new_photo() for _ in range(CLIENTS)], REPLY_TOKENS))
    print(f"| transformers, float32 | {tokens} | {CLIENTS / elapsed_s:.3f} | {first_s:.2f} | |")


def converted(folder: Path, sources: Path, gguf_type: str) -> Path:
    def build(out: Path) -> None:
        command = [
            sys.executable,
            sources / "convert_hf_to_gguf.py",
            folder,
            "--outtype",
            gguf_type,
        ]
        for name, flags in (("model", []), ("mmproj", ["--mmproj"])):
            arguments = [*command, *flags, "--outfile", out / f"{name}.gguf"]
            subprocess.run(arguments, check=True, capture_output=True)

    return cached_artifact(Source(folder), "benchmark", 1, {"gguf_type": gguf_type}, build)


def llama_server(folder: Path, args: argparse.Namespace) -> None:
    if not args.llama_cpp:
        sys.exit("llama-server needs --llama-cpp")
    files, port = converted(folder, args.llama_cpp, args.gguf_type), free_port()
    arguments = [llama_program("llama-server"), "--model", files / "model.gguf"]
    arguments += ["--mmproj", files / "mmproj.gguf", "--parallel", CLIENTS, "--threads", len(CORES)]
    arguments += ["--ctx-size", 2048 * CLIENTS, "--host", HOST, "--port", port]
    command, url = Command([*arguments, "--no-ui", "--offline"]), f"http://{HOST}:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        ServerProcess(command, url, Path(log.name)) as server,
    ):
        server.wait_until_ready()
        measure_server(f"llama-server, {args.gguf_type}", Endpoint(url, "model"), args.rounds)


def main() -> None:
    servers = {"fleetserve": fleetserve, "transformers": transformers, "llama-server": llama_server}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=servers, default=servers)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="Fleetserve's")
    parser.add_argument("--longest-edge", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3, help="of first and second questions")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its sources")
    parser.add_argument("--gguf-type", default="f16")
    args = parser.parse_args(namespace=argparse.Namespace(pauses=[]))
    folder = with_longest_edge(args.longest_edge)
    print("| | Prompt tokens | Replies a second | First token, s | Second question, s |")
    print("|---|---|---|---|---|", flush=True)
    for name in args.only:
        servers[name](folder, args)
    if args.pauses:
        print("\n| Longest pause, s | Beside an image | Beside a long prompt | Ratio |")
        print("|---|---|---|---|", *args.pauses, sep="\n")


if __name__ == "__main__":
    main()
