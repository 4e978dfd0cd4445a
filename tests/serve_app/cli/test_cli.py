import errno
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version

import gguf
import pytest
import yaml

from serve_app.cli.options import DEFAULT_CONFIG
from serve_app.config import fleet_application, parse_args
from serve_app.local import launcher
from serve_app.local.launch_record import Flags, LaunchRecord
from serve_app.local.machine import LaunchError, claim_port, free_port
from tests.support.commands import assert_one_error, fleetserve, run_fleetserve
from tests.support.fleet import Launched, document_for


@pytest.fixture
def config(tmp_path, tiny_chat_folder):
    (tmp_path / "tiny").symlink_to(tiny_chat_folder)
    models = {"tiny": {"kind": "chat", "source": str(tmp_path / "tiny")}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(document_for(models)))
    return tmp_path / "c.yaml"


def test_plan_for_other_gpus_as_json_and_as_a_table(config):
    cluster = ("--gpus", 2, "--gpu-memory", "24 GiB")
    model = json.loads(fleetserve("plan", config, *cluster, "--json").stdout)["models"]["tiny"]
    assert (model["kind"], model["backend"], model["min_replicas"]) == ("chat", "transformers", 1)
    assert 0 < model["num_gpus"] < 1 and model["memory_bytes"] and model["max_replicas"] > 1
    assert "tiny" in fleetserve("plan", config, *cluster).stdout


def test_plan_refusals_are_messages(config):
    for words, cause in (
        ((config, "--gpus", 1, "--gpu-memory", "100MiB"), "tiny"),
        ((config, "--gpus", 1), "--gpu-memory"),
        ((config, "--gpus", 1, "--gpu-memory", "big"), "24GiB"),
        (("nowhere.yaml",), "cannot read nowhere.yaml"),
    ):
        result = fleetserve("plan", *words)
        assert isinstance(result.exception, SystemExit) and cause in result.output


def test_plan_shows_routes(config):
    document = yaml.safe_load(config.read_text())
    args = fleet_application(document)["args"]
    args["models"]["other"] = args["models"]["tiny"]
    args["routes"] = {"prod": {"models": {"tiny": 9, "other": 1}, "fallback": ["other"]}}
    config.write_text(yaml.safe_dump(document, sort_keys=False))
    assert "prod: tiny 90%, other 10%; falls back to other" in fleetserve("plan", config).stdout


def test_help_imports_nothing_heavy():
    code = "import sys, serve_app.cli; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "httpx", "huggingface_hub", "ray", "numpy"}.intersection(imported)


def test_version():
    assert fleetserve("--version").stdout == f"fleetserve {version('fleetserve')}\n"


def test_up_takes_models_or_one_config(config, shelf, monkeypatch):
    launched = []
    monkeypatch.setattr(launcher, "up", lambda document, *_: launched.append(document))
    sources = (config.with_name("tiny"), shelf["bert"], "builtin:sumobot", shelf["bert"])
    assert fleetserve("up", *sources, "--host", "::1").exit_code == 0
    models = parse_args(fleet_application(launched[0])["args"]).models
    kinds = {name: model.kind for name, model in models.items()}
    assert kinds == {"tiny": "chat", "bert": "reranker", "sumobot": "action"}
    assert launched[0]["http_options"] == {"host": "::1"}
    assert fleetserve("up", config.rename(config.with_name("no-suffix"))).exit_code == 0
    assert list(fleet_application(launched[1])["args"]["models"]) == ["tiny"]
    for words, cause in (
        (("nowhere.yaml",), "cannot read nowhere.yaml"),
        (("builtin:sumobot", "c.yaml"), "one config, or only models"),
        (("/no/such/model",), "does not exist"),
    ):
        assert cause in fleetserve("up", *words).output


def test_apply_says_when_no_fleet_runs(config):
    assert "serve deploy" in fleetserve("apply", config, "--port", free_port()).output


def test_a_port_is_taken_before_anything_listens_on_it():
    port = free_port()
    with ExitStack() as first, ExitStack() as second:
        assert claim_port("127.0.0.1", port, first) is None
        assert "another fleet" in claim_port("127.0.0.1", port, second)
        first.close()
        assert claim_port("127.0.0.1", port, second) is None


def test_convert_writes_a_gguf_file(config):
    out = config.with_name("tiny.gguf")
    assert fleetserve("convert", config.with_name("tiny"), out).exit_code == 0
    assert out.read_bytes().startswith(b"GGUF")


def test_init_writes_the_default_config_and_overwrites_nothing(tmp_path):
    path = tmp_path / "config.yaml"
    assert fleetserve("init", path).exit_code == 0
    assert path.read_text() == DEFAULT_CONFIG.read_text()
    path.write_text("mine")
    assert "exists" in fleetserve("init", path).output
    assert path.read_text() == "mine"


def test_init_writes_the_named_models_or_nothing(config, shelf, tmp_path):
    (odd := tmp_path / "a: b, #c \\1 é").symlink_to(shelf["bert"])
    path = tmp_path / "new.yaml"
    assert fleetserve("init", config.with_name("tiny"), odd, path).exit_code == 0
    written, default = yaml.safe_load(path.read_text()), yaml.safe_load(DEFAULT_CONFIG.read_text())
    assert fleet_application(written).pop("args")["models"] == {
        "tiny": {"kind": "chat", "source": str(config.with_name("tiny"))},
        "a:-b-c-1": {"kind": "reranker", "source": str(odd)},
    }
    del fleet_application(default)["args"]
    assert written == default
    path.unlink()
    assert_one_error(fleetserve("init", "/no/such/model", path), "does not exist")
    assert_one_error(run_fleetserve("init", path, file_bytes=100), "cannot write")
    assert not path.exists()


def test_convert_leaves_nothing_after_a_full_disk_or_ctrl_c(config, monkeypatch):
    def write_half(failure):
        def write(writer, **_):
            writer.fout[0].write(b"half")
            raise failure

        monkeypatch.setattr(gguf.GGUFWriter, "write_kv_data_to_file", write)
        return fleetserve("convert", config.with_name("tiny"), config.parent / "out" / "t.gguf")

    assert_one_error(write_half(OSError(errno.ENOSPC, "No space left")), "No space left")
    interrupted = write_half(KeyboardInterrupt())
    assert (interrupted.exit_code, interrupted.output) == (130, "Interrupted.\n")
    assert list((config.parent / "out").iterdir()) == []


def test_status_shows_each_model_or_says_that_nothing_answers(fleet):
    lines = fleetserve("status", fleet.url).stdout.splitlines()
    assert any(line.split()[:3] == ["reranker", "healthy", "1"] for line in lines)
    as_json = json.loads(fleetserve("status", fleet.url, "--json").stdout)
    assert as_json["models"]["reranker"]["status"] == "healthy"
    assert "no fleet answers" in fleetserve("status", f"http://127.0.0.1:{free_port()}").output


def test_apply_finds_the_fleet_and_leaves_unchanged_models_alone(fleet):
    before = {name: fleet.pids(name) for name in ("chat", "ingress")}
    assert "chat stay" in " ".join(
        fleetserve("plan", fleet.config, "--against", fleet.url).stdout.split()
    )
    applied = fleetserve("apply", fleet.config)
    assert applied.exit_code == 0 and "chat stay" in " ".join(applied.stdout.split())
    assert {name: fleet.pids(name) for name in before} == before
    assert fleet.http.get("/ready").json() == {"status": "ready"}


def test_up_says_when_the_port_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launched = Launched(document_for({}), tmp_path, port=taken.getsockname()[1])
        assert launched.process.wait(300) == 1
    assert f"port {launched.port}" in launched.output and "--port" in launched.output


def test_up_serves_beyond_loopback_only_with_keys_or_when_told_to(monkeypatch):
    monkeypatch.delenv("FLEETSERVE_API_KEYS", raising=False)
    monkeypatch.setattr(launcher.signal, "signal", lambda *_: None)
    monkeypatch.setattr(launcher._Launch, "run", lambda *_: None)
    words = ("up", "builtin:sumobot", "--host", "0.0.0.0")
    refused = fleetserve(*words)
    assert refused.exit_code == 1
    assert "FLEETSERVE_API_KEYS" in refused.output and "allow_anonymous" in refused.output
    assert fleetserve(*words, "--allow-anonymous").exit_code == 0
    monkeypatch.setenv("FLEETSERVE_API_KEYS", "sk-5d20f7e91c4f1d9c0b7ae82a66d013")
    assert fleetserve(*words).exit_code == 0


def test_apply_keeps_the_flags_of_up_and_refuses_what_serve_would_ignore(tmp_path):
    running = {"host": "0.0.0.0", "port": 8000}
    record = LaunchRecord(
        origin="",
        url="http://127.0.0.1:8000",
        app_name="fleet",
        http_options=running,
        dashboard_url="http://127.0.0.1:8265",
        token_path=tmp_path / "token",
        flags=Flags(host="0.0.0.0", allow_anonymous=True),
    )
    applied = record.adapt(document_for({}) | {"http_options": {"host": "127.0.0.1"}})
    assert applied["http_options"] == running
    assert fleet_application(applied)["args"]["allow_anonymous"]
    with pytest.raises(LaunchError, match="ssl_certfile cannot change"):
        record.adapt(document_for({}) | {"http_options": {"ssl_certfile": "/fleet.crt"}})


def test_up_stops_early_if_no_model_can_load(tmp_path):
    document = document_for({"lost": {"kind": "gpt", "source": "/no/such/model"}})
    launched = Launched(document, tmp_path)
    assert launched.process.wait(300) == 1
    assert launched.output.count("lost cannot load: /no/such/model does not exist") == 1
    assert "Starting Ray" not in launched.output
