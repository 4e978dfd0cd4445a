"""The comparison's bookkeeping: its rows, its report, and the servers that it starts."""

import sys

import psutil
import pytest

from benchmarks.compare import peers, report
from benchmarks.compare.__main__ import with_earlier_rows
from benchmarks.compare.measure import Effort, measure
from benchmarks.compare.process import Command
from benchmarks.compare.rows import ROWS, judge
from benchmarks.compare.workloads import SHORT_1, SHORT_16
from serve_app.bench.client import Sample
from serve_app.bench.load import Round, summarise

# Answers with 8 tokens whatever is asked, and starts a child that outlives it in a new session.
SCRIPTED_SERVER = """
import pathlib, subprocess, sys
from aiohttp import web
from benchmarks.compare.servers.web import serve, text_frame, usage_frame

child = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(sys.argv[2]).write_text(str(child.pid))

async def chat(request):
    if (await request.json())["model"] == "short":
        return web.Response(body=usage_frame(5, 3))
    return web.Response(body=text_frame("text") + usage_frame(5, 8))

serve({"/v1/chat/completions": chat})
"""


def results_with(rates):
    """Every workload of every server at 100 a second, but for the servers in `rates`."""

    def figures(server, workload):
        sample = Sample(rates.get(server, 100), 1, prompt_tokens=1873, arrivals_s=(0.1, 0.15))
        return summarise([Round([sample], 1)]) | {"unit": workload.unit}

    servers = {
        name: {
            "startup_s": 1,
            "memory_bytes": 4e9,
            "models": {
                model: {each.name: figures(name, each) for each in workloads}
                for model, workloads in server.models.items()
            },
        }
        for name, server in peers.SERVERS.items()
    }
    return {"servers": servers}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.title}, {row.workload.name}")
def test_the_default_servers_measure_both_sides_of_every_row(row):
    servers = results_with({})["servers"]
    usual = {name: each for name, each in servers.items() if peers.SERVERS[name].by_default}
    assert judge({"servers": usual}, row).ratio == 1


def test_a_peer_counts_at_its_best_setting():
    text = report.markdown(results_with({"vllm-chat-bfloat16": 50, "vllm-chat-float32": 200}))
    rates = "100 tokens/s (one round) | 200 tokens/s (one round)"
    assert f"| Chat, greedy | 1 × 1,873 + 32 | vLLM, float32 | {rates} | 0.50× |" in text
    assert "| Chat, greedy | 1 × 1,873 + 32 | 100 / 100 | 100 / 100 | 50 / 50 | 50 / 50 |" in text


def test_a_missing_peer_is_reported_as_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    results = results_with({})
    for name in ("llama-server", "llama-server-unified"):
        results["servers"][name] = measure(peers.SERVERS[name], tmp_path / "log", Effort())
    lines = [line for line in report.markdown(results).splitlines() if "Q8_0" in line]
    assert ["llama-server missing" in line for line in lines] == [True] * 8


def test_a_slow_workload_gets_fewer_rounds_but_at_least_one():
    effort = Effort(rounds=3, row_s=10)
    times_s = [[], [4], [6], [4, 4], [1, 1], [1, 1, 1]]
    wanted = [effort.wants_another([Round([], s) for s in each]) for each in times_s]
    assert wanted == [True, True, False, False, True, False]


def test_measuring_some_rows_again_keeps_the_others():
    earlier = {"models": {"chat": {"a": 1, "b": 1}, "reranker": {"c": 1}}}
    merged = with_earlier_rows({"models": {"chat": {"b": 2}}}, earlier)
    assert merged == {"models": {"chat": {"a": 1, "b": 2}, "reranker": {"c": 1}}}


def test_a_server_that_exits_is_an_error_in_its_entry(tmp_path):
    server = peers.Server(lambda *_: Command([sys.executable, "-c", "exit(3)"]), {"a": [SHORT_1]})
    assert measure(server, tmp_path / "log", Effort())["error"] == "it exited with status 3"


def test_a_short_reply_fails_only_its_workload_and_no_process_is_left(tmp_path):
    pid_file = tmp_path / "pid"
    server = peers.Server(
        lambda port: Command([sys.executable, "-c", SCRIPTED_SERVER, port, pid_file]),
        {"short": [SHORT_1], "whole": [SHORT_16]},
    )
    entry = measure(server, tmp_path / "log", Effort(rounds=2, row_s=600, smoke=True))
    assert entry["models"]["short"]["short-1"]["error"] == "asked for 8 tokens, but got 3"
    assert entry["models"]["whole"]["short-16"]["rounds"] == 2
    assert entry["memory_bytes"] > 0
    pid = int(pid_file.read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
