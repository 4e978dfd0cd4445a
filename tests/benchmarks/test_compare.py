"""The comparison's bookkeeping: its rows, its report, and the servers that it starts."""

import sys

import llguidance
import psutil
import pytest

from benchmarks.compare import peers, report
from benchmarks.compare.__main__ import with_earlier_rows
from benchmarks.compare.measure import Effort, measure
from benchmarks.compare.process import Command
from benchmarks.compare.rows import ROWS, judge
from benchmarks.compare.workloads import SHORT_1, SHORT_16, action_gbnf
from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable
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
            "memory_read_bytes_per_s": 25e9,
            "file_bytes": dict.fromkeys(server.files, 1e9),
            "models": {
                model: {each.name: figures(name, each) for each in workloads}
                for model, workloads in server.models.items()
            },
        }
        for name, server in peers.SERVERS.items()
    }
    return {"servers": servers}


def test_the_default_servers_measure_both_sides_of_every_row():
    servers = results_with({})["servers"]
    usual = {name: each for name, each in servers.items() if peers.SERVERS[name].by_default}
    assert [row for row in ROWS if not judge({"servers": usual}, row)] == []


def test_every_workload_of_every_server_is_in_a_row():
    ours = {(*row.ours, row.workload.name) for row in ROWS}
    theirs = {(name, row.their_model, row.workload.name) for row in ROWS for name in row.theirs}
    assert ours | theirs == {
        (name, model, each.name)
        for name, server in peers.SERVERS.items()
        for model, each in Effort().jobs(server)
    }


def test_a_ratio_under_its_target_is_marked_as_missed():
    text = report.markdown(results_with({"fleetserve-gguf": 120}))
    verdicts = [line.split(" | ")[-1] for line in text.splitlines() if "| Q4_K_M" in line]
    assert verdicts[:3] == ["1.1× |", "1.5×, **missed** |", "1.5×, **missed** |"]


def test_decoding_is_a_share_of_the_bandwidth_that_was_measured_before_that_server():
    results = results_with({"llama-server-q4_k_m-unified": 200})
    results["servers"]["llama-server-q4_k_m-unified"]["memory_read_bytes_per_s"] = 40e9
    _, first, *others = report.bandwidths(results)  # 1 GB in each pause of 50 ms
    assert first == ("Q4_K_M, SmolLM2-1.7B", "20.0 GB/s (80%)", "20.0 GB/s (50%)")
    assert [title for title, *_ in others] == ["Q8_0", "Q8_0 on `llama_cpp`"]


def test_twins_take_each_workload_in_turn():
    jobs = Effort().jobs(peers.SERVERS["fleetserve-families"])
    assert [each.name for _, each in jobs] == ["short-1"] * 4 + ["short-12"] * 4 + ["prompt-1"] * 4


@pytest.mark.parametrize(
    ("answer", "is_valid"),
    [
        *((each, True) for each in (" SK", " FWD0.11, DS", " TL9.00, TR1.23, SK")),
        *((each, False) for each in ("SK", " FWD", " SK0.11", " TL1.2", " SK, SK, SK, SK", " SK,")),
    ],
)
def test_llama_servers_bots_have_the_same_grammar_as_ours(answer, is_valid):
    spec, tokenizer = ActionSpec(source="builtin:sumobot"), llguidance.LLTokenizer("byte")
    for notation, grammar in (("lark", ActionTable(spec).grammar), ("gbnf", action_gbnf(spec))):
        matcher = llguidance.LLMatcher(tokenizer, llguidance.grammar_from(notation, grammar))
        is_accepted = matcher.consume_tokens(list(answer.encode())) and matcher.is_accepting()
        assert is_accepted == is_valid


def test_a_peer_counts_at_its_best_setting():
    text = report.markdown(results_with({"vllm-chat-bfloat16": 50, "vllm-chat-float32": 200}))
    rates = "100 tokens/s (one round) | 200 tokens/s (one round)"
    assert f"| Chat, greedy | 1 × 1,873 + 32 | vLLM, float32 | {rates} | 0.50× |" in text
    assert "| Chat, greedy | 1 × 1,873 + 32 | 100 / 100 | 100 / 100 | 50 / 50 | 50 / 50 |" in text


def test_a_missing_peer_is_reported_as_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    results = results_with({})
    for name in ("llama-server-q8_0", "llama-server-q8_0-unified"):
        results["servers"][name] = measure(peers.SERVERS[name], tmp_path / "log", Effort())
    assert report.markdown(results).count("| llama-server-q8_0 missing |") == 8


def test_a_slow_workload_gets_fewer_rounds_but_at_least_one():
    effort = Effort(rounds=3, row_s=10)
    times_s = [[], [4], [6], [4, 4], [1, 1], [1, 1, 1]]
    wanted = [effort.wants_another([Round([], s) for s in each]) for each in times_s]
    assert wanted == [True, True, False, False, True, False]


def test_a_peers_other_setting_gets_one_round_only_if_it_is_clearly_slower():
    done = [Round([Sample(100, 1)], 1)]
    wanted = [Effort().wants_another(done, rival_per_s) for rival_per_s in (90, 110, 120)]
    assert wanted == [True, True, False]
    assert Effort().wants_another([], 120)


def test_measuring_some_rows_again_keeps_the_others():
    earlier = {"models": {"chat": {"a": 1, "b": 1}, "reranker": {"c": 1}}}
    merged = with_earlier_rows({"models": {"chat": {"b": 2}}}, earlier)
    assert merged == {"models": {"chat": {"a": 1, "b": 2}, "reranker": {"c": 1}}}


def test_a_server_that_exits_is_an_error_in_its_entry(tmp_path):
    server = peers.Server(lambda *_: Command([sys.executable, "-c", "exit(3)"]), {"a": [SHORT_1]})
    assert measure(server, tmp_path / "log", Effort())["error"] == "it exited with status 3"


def test_a_server_that_refuses_a_model_is_reported_with_the_first_cause(tmp_path):
    log = [
        "(pid=1) WARNING [a.py:1] This can cause errors like `OSError: too many files`",
        "(pid=2) ERROR [b.py:1] RuntimeError: raised in a subprocess:",
        "(pid=2) ERROR [b.py:2] ValueError: no kernel for /home/me/model | here",
        "(pid=1) RuntimeError: the engine did not start",
    ]
    program = "import sys; sys.exit(sys.argv[1])"
    command = Command([sys.executable, "-c", program, "\n".join(log)])
    entry = measure(peers.Server(lambda _: command, {"a": [SHORT_1]}), tmp_path / "log", Effort())
    results = results_with({})
    results["servers"] |= dict.fromkeys(("vllm-gemma3-bfloat16", "vllm-gemma3-float32"), entry)
    assert "failed: ValueError: no kernel for <path> here |" in report.markdown(results)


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
