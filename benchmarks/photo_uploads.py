"""How long phones' photos hold up the ingress on their way to a replica.

    python -m benchmarks.photo_uploads [--repeats 5] [--python-proxy]

Each conversation goes to /tokenize, so the replica reads only headers and the time is that of the
way there. Meanwhile `/live` is asked again and again. The figures are medians.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from serve_app.config import HAPROXY_VARIABLE
from tests.support.fleet import Launched, running_fleet
from tests.support.pictures import data_url, saved

MODELS = {"chat": {"kind": "chat", "source": "HuggingFaceTB/SmolVLM-256M-Instruct"}}
PHOTO_SIZE = (8064, 6048)


def photo() -> bytes:
    """Noise, at a scale that makes the file as large as a real one."""
    noise = np.random.default_rng(0).integers(0, 256, (756, 1008, 3), np.uint8)
    return saved(Image.fromarray(noise).resize(PHOTO_SIZE), "JPEG", quality=88)


def body_of(content: object) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}]}).encode()


def measure(fleet: Launched, body: bytes) -> tuple[int, float, float]:
    """The status, the request's time and the longest answer of `/live`, in milliseconds."""
    with ThreadPoolExecutor(1) as thread:
        sending, longest_s = thread.submit(fleet.http.post, "/tokenize", content=body), 0.0
        while not sending.done():
            longest_s = max(longest_s, fleet.http.get("/live").elapsed.total_seconds())
            time.sleep(0.002)
    response = sending.result()
    return response.status_code, 1000 * response.elapsed.total_seconds(), 1000 * longest_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--python-proxy", action="store_true", help="in place of HAProxy")
    args = parser.parse_args()
    part = {"type": "image_url", "image_url": {"url": data_url(photo(), "image/jpeg")}}
    bodies = {
        "15 MiB of text": body_of("word " * 3 * 2**20),
        "One 48-megapixel photo": body_of([part]),
        "Six of them": body_of([part] * 6),
    }
    with running_fleet(MODELS, env={HAPROXY_VARIABLE: "0"} if args.python_proxy else {}) as fleet:
        print("| Request | Body, MiB | Status | Its time, ms | Longest /live, ms |")
        print("|---|---|---|---|---|")
        for name, body in bodies.items():
            runs = [measure(fleet, body) for _ in range(args.repeats)]
            medians = (f"{statistics.median(each):.0f}" for each in zip(*runs, strict=True))
            print(f"| {name} | {len(body) >> 20} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
