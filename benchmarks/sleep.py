"""The first token from a sleeping replica against one from zero replicas, and a sleeper's memory.

python -m benchmarks.sleep [--source MODEL] [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import time

import psutil

from tests.support.fleet import Launched, running_fleet, wait_for

SLEEP_AFTER_S = 2
# Private memory is what a process cannot give back: its anonymous pages, shared by a fork or not.
_IMPORTS = """
import deployments.chat, deployments.backends.hf.generate, transformers.models.llama.modeling_llama
print(flush=True)
input()
"""


def anonymous_mb(pid: int) -> float:
    return sum(each.anonymous for each in psutil.Process(pid).memory_maps()) / 1e6


def first_token_s(fleet: Launched, model: str) -> float:
    started_s = time.perf_counter()
    messages = [{"role": "user", "content": "Name a colour."}]
    fleet.openai.chat.completions.create(model=model, messages=messages, max_tokens=1)
    return time.perf_counter() - started_s


def wait_until_asleep(fleet: Launched) -> None:
    time.sleep(SLEEP_AFTER_S + 1)  # just after a short wake, /health may still say asleep
    wait_for(lambda: fleet.http.get("/health").json()["models"]["sleeper"]["status"] == "asleep")
    time.sleep(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="of wakes")
    options = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _IMPORTS], **pipes) as imports:
        imports.stdout.readline()
        imports_mb = anonymous_mb(imports.pid)
        imports.communicate(b"\n")

    chat = {"kind": "chat", "source": options.source, "dtype": "bfloat16"}
    models = {"sleeper": chat | {"sleep_after_s": SLEEP_AFTER_S}}
    models["cold"] = chat | {"replicas": {"min": 0}}
    with running_fleet(models) as fleet:
        (pid,), wakes_s = fleet.pids("sleeper"), []
        for _ in range(options.rounds):
            wait_until_asleep(fleet)
            asleep_mb = anonymous_mb(pid)
            wakes_s.append(first_token_s(fleet, "sleeper"))
        awake_s, awake_mb = first_token_s(fleet, "sleeper"), anonymous_mb(pid)
        wait_until_asleep(fleet)
        cold_s = first_token_s(fleet, "cold")
    print("| | First token | Private memory |\n|---|---|---|")
    print(f"| Awake | {awake_s:.2f} s | {awake_mb:.0f} MB |")
    print(f"| Asleep | {statistics.median(wakes_s):.2f} s | {asleep_mb:.0f} MB |")
    print(f"| Zero replicas | {cold_s:.1f} s | |")
    print(f"| A process with only the imports | | {imports_mb:.0f} MB |")


if __name__ == "__main__":
    main()
