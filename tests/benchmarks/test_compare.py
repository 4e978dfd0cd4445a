"""The comparison's bookkeeping: its rows, its verdicts, and the servers that it starts."""

import sys

import psutil
import pytest

from benchmarks.compare import peers, report
from benchmarks.compare.measure import measure
from benchmarks.compare.process import Command
from benchmarks.compare.targets import ROWS, judge
from benchmarks.compare.workloads import CHAT_1, CHAT_16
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

serve("/v1/chat/completions", chat)
"""


def results_with(rates, first_tokens_s=None):
    """Every workload of every server at 100 a second, but for the servers in `rates`."""

    def figures(server, workload):
        first_token_s = (first_tokens_s or {}).get(server, 0.1)
        sample = Sample(rates.get(server, 100), 1, arrivals_s=(first_token_s,))
        return summarise([Round([sample], 1)]) | {"unit": workload.unit}

    servers = {
        name: {
            "startup_s": 1,
            "memory_bytes": 4e9,
            "replica_memory_bytes": dict.fromkeys(server.models, 5e8),
            "models": {
                model: {each.name: figures(name, each) for each in workloads}
                for model, workloads in server.models.items()
            },
        }
        for name, server in peers.SERVERS.items()
    }
    return {"servers": servers}


def row_of(workload, against):
    return next(row for row in ROWS if (row.workload, row.against) == (workload, against))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.work} against {row.against}")
def test_some_server_measures_both_sides_of_every_row(row):
    assert judge(results_with({}), row).ratio == 1


def test_a_peer_counts_at_its_best_setting():
    results = results_with({"llama-server": 50, "llama-server-unified": 200})
    assert judge(results, row_of("actions", "llama-server")).ratio == 0.5


def test_the_fastest_backend_is_the_better_of_ours():
    row = next(row for row in ROWS if "fastest backend" in row.work)
    assert judge(results_with({"fleetserve": 150}), row).model == "chat"
    assert judge(results_with({"fleetserve-variants": 150}), row).model == "onnx"


def test_the_ratio_without_speculation_stands_beside_the_main_one():
    results = results_with({"fleetserve": 150, "fleetserve-no-speculation": 90})
    outcome = judge(results, row_of("chat-1", "vLLM"))
    assert (outcome.ratio, outcome.ratio_without_speculation) == (1.5, 0.9)


def test_an_earlier_first_token_is_a_higher_ratio():
    results = results_with({}, {"fleetserve-variants": 2.0})
    assert judge(results, row_of("second-turn", "No prefix reuse")).ratio == pytest.approx(20)


def test_a_missing_peer_is_reported_as_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    results = results_with({})
    for name in ("llama-server", "llama-server-unified"):
        results["servers"][name] = measure(peers.SERVERS[name], tmp_path, rounds=1)
    lines = [line for line in report.markdown(results).splitlines() if "GGUF chat" in line]
    assert ["llama-server missing" in line for line in lines] == [True, True]


def test_a_server_that_exits_is_an_error_in_its_entry(tmp_path):
    server = peers.Server(lambda *_: Command([sys.executable, "-c", "exit(3)"]), {"a": [CHAT_1]})
    assert measure(server, tmp_path, rounds=1)["error"] == "it exited with status 3"


def test_a_short_reply_fails_only_its_workload_and_no_process_is_left(tmp_path):
    pid_file = tmp_path / "pid"
    server = peers.Server(
        lambda port, _: Command([sys.executable, "-c", SCRIPTED_SERVER, port, pid_file]),
        {"short": [CHAT_1], "whole": [CHAT_16]},
    )
    entry = measure(server, tmp_path, rounds=2, smoke=True)
    assert entry["models"]["short"]["chat-1"]["error"] == "asked for 8 tokens, but got 3"
    assert entry["models"]["whole"]["chat-16"]["rounds"] == 2
    assert entry["memory_bytes"] > 0
    pid = int(pid_file.read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
