import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from deployments.files.cache_entries import downloaded_entries
from serve_app.local import run_logs
from serve_app.local.machine import free_port
from serve_app.local.run_logs import RunLogs
from tests.support.commands import assert_one_error, fleetserve
from tests.support.fleet import Launched, document_for, wait_for
from tests.support.models import MINILM, fetch

KEY = "sk-5d20f7e91c4f1d9c0b7ae82a66d013"


def mode(path):
    return path.stat().st_mode & 0o777


def past_run(home, number, size_bytes=10):
    with RunLogs(home) as logs:
        (logs.folder / "replica_fleet_chat_a.log").write_bytes(bytes(size_bytes))
    return logs.folder.rename(home / f"run-2000-{number}")


def test_old_runs_go_by_count_and_by_size_but_never_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(run_logs, "EARLIER_RUNS", 3)
    monkeypatch.setattr(run_logs, "EARLIER_BYTES", 100)
    with RunLogs(tmp_path) as live:
        live.folder = live.folder.rename(tmp_path / "run-1999")
        runs = [past_run(tmp_path, number) for number in range(5)]
        with RunLogs(tmp_path):
            assert [run.exists() for run in runs] == [False, False, True, True, True]
        large = past_run(tmp_path, 5, size_bytes=200)
        with RunLogs(tmp_path):
            pass  # a run with no logs leaves no folder
        assert set(tmp_path.iterdir()) == {live.folder, large}


def test_nothing_of_the_users_is_removed_or_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(run_logs, "EARLIER_RUNS", 1)
    (home := tmp_path / "logs").mkdir()
    home.chmod(0o755)
    (home / "run-1").mkdir()
    (home / "run-0").symlink_to(past_run(tmp_path / "other", 0))
    ours = past_run(home, 0)
    theirs = [home / "proxy_a.log", home / "run-1" / "proxy_a.log", ours / "notes.txt"]
    for path in theirs:
        path.touch()
        path.chmod(0o644)
    past_run(home, 1)
    with RunLogs(home) as logs:
        (logs.folder / "proxy_link.log").symlink_to(theirs[0])
        logs.tidy([])
    assert [mode(path) for path in (home, *theirs)] == [0o755, 0o644, 0o644, 0o644]
    assert list(ours.iterdir()) == [theirs[2]] and len(list((home / "run-0").iterdir())) == 2


def test_a_run_loses_its_oldest_files_but_none_that_is_being_written(tmp_path, monkeypatch):
    monkeypatch.setattr(run_logs, "RUN_BYTES", 250)
    with RunLogs(tmp_path) as logs:
        files = [logs.folder / f"replica_fleet_chat_{number}.log" for number in range(4)]
        for age, path in enumerate(files):
            path.write_bytes(bytes(100))
            os.utime(path, (age, age))
        command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
        with (
            files[0].open("ab") as log,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log),
        ):
            logs.tidy([])
    assert [path.exists() for path in files] == [True, False, False, True]


def test_the_last_words_of_a_process_are_copied(tmp_path):
    streams = [tmp_path / f"worker-{'a' * 56}-01000000-{pid}.err" for pid in (7, 8)]
    streams[0].write_text(":job_id:01000000\n")
    streams[1].write_text(":job_id:01000000\n" + "x" * 2**21 + "Segmentation fault")
    with RunLogs(tmp_path / "logs") as logs:
        logs.tidy(streams)
    (copy,) = logs.folder.glob("*.log")
    assert copy.name == "stderr_worker-8.log" and copy.stat().st_size == 2**20
    assert copy.read_text().endswith("Segmentation fault")


def test_a_log_folder_that_cannot_be_made_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "file").touch()
    words = ("builtin:sumobot", "--port", free_port(), "--log-dir", tmp_path / "file" / "logs")
    assert_one_error(fleetserve("up", *words), "cannot keep logs in")


@pytest.mark.slow
def test_a_service_reports_to_systemd_and_its_private_logs_outlive_a_kill(tmp_path):
    fetch(MINILM)
    models = {
        "action": {"kind": "action", "source": "builtin:sumobot"},
        "idle": {"kind": "reranker", "source": MINILM, "replicas": {"min": 0}},
    }
    document = document_for(models)
    document["applications"][0]["runtime_env"] = {"env_vars": {"FLEETSERVE_API_KEYS": KEY}}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        fleet = Launched(document, tmp_path, env={"NOTIFY_SOCKET": str(tmp_path / "notify")})
        try:
            fleet.wait_until_ready()
            assert manager.recv(100) == b"READY=1"
            token = fleet.token_path.read_text()
            started = psutil.Process(fleet.process.pid).children(recursive=True)
            logs = Path(re.search(r"Logs +(\S+)", fleet.output)[1])
            assert any(each.model == MINILM and each.is_in_use() for each in downloaded_entries())
            response = fleet.http.post("/query", json={"state": "a"}, headers={"X-API-Key": KEY})
            (requests,) = logs.glob(re.search(r"Requests .*/(\S+)", fleet.output)[1])
            wait_for(lambda: response.headers["X-Request-Id"] in requests.read_text())
        finally:
            fleet.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, started)))
    shutil.rmtree(fleet.token_path.parent)
    text = "".join(path.read_text() for path in logs.iterdir())
    assert "POST /query 200" in text and KEY not in text and token not in text
    assert logs.is_relative_to(tmp_path / "state") and mode(logs) == 0o700
    assert {mode(path) for path in logs.iterdir()} == {0o600}


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
