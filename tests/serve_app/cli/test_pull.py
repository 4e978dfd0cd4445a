"""`fleetserve pull` and `plan MODEL`, on a mock hub."""

import json
import random
import shutil
import signal
from types import SimpleNamespace

import pytest
import yaml
from rich.console import Console

from deployments.files.sources import Source
from serve_app.local.progress import showing_progress
from tests.support.commands import assert_one_error, fleetserve, run_fleetserve, start_fleetserve
from tests.support.fleet import document_for
from tests.support.planning import spec

WEIGHTS = random.Random(0).randbytes(300_000)
MODEL = {"config.json": "{}", "tokenizer.json": "[]", "model.safetensors": WEIGHTS}


@pytest.fixture
def config(hub, tmp_path):
    """Of a model whose files only `pull` has to make sense of."""
    hub.push("org/repo", MODEL)
    models = {"a": {"kind": "chat", "source": "org/repo", "load_retries": 0}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(document_for(models)))
    return tmp_path / "c.yaml"


def env_for(hub):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "0"}


def partials(hub):
    return [path.stat().st_size for path in hub.cache.rglob("*.incomplete")]


def ranges(hub):
    return [wanted for name, wanted in hub.downloads if name == "model.safetensors"]


def pulled_weights():
    return (Source.of(spec("org/repo")).on_disk() / "model.safetensors").read_bytes()


def test_ctrl_c_keeps_what_has_come_and_the_next_pull_asks_for_the_rest(hub, config):
    hub.bytes_per_answer, hub.after_part = 100_000, "stall"
    with start_fleetserve("pull", config, env=env_for(hub)) as process:
        lines = iter(process.stdout)
        next(line for line in lines if "33% of 300.0 kB" in line)
        process.send_signal(signal.SIGINT)
        assert [*lines] == ["Interrupted. The same command resumes the download.\n"]
    assert process.returncode == 130
    assert partials(hub) == [100_000] and Source.of(spec("org/repo")).on_disk() is None

    hub.bytes_per_answer = None
    resumed = fleetserve("pull", config)
    assert "Resuming org/repo/model.safetensors: 33%" in resumed.stderr
    assert resumed.stdout == "org/repo is ready (300.0 kB)\n"
    assert (ranges(hub), partials(hub), pulled_weights()) == ([None, "bytes=100000-"], [], WEIGHTS)


def test_a_connection_that_is_cut_again_and_again_loses_no_byte(hub, config):
    hub.bytes_per_answer = 120_000
    assert fleetserve("pull", config).exit_code == 0
    assert (ranges(hub), pulled_weights()) == ([None, "bytes=120000-", "bytes=240000-"], WEIGHTS)


@pytest.mark.parametrize("trouble", ["no ranges", "damaged", "too long"])
def test_a_part_that_cannot_be_used_is_fetched_anew(hub, config, trouble):
    hub.bytes_per_answer, hub.has_ranges = 120_000, False
    assert_one_error(fleetserve("pull", config), "cannot download org/repo")
    hub.bytes_per_answer, hub.has_ranges = None, trouble != "no ranges"
    if trouble != "no ranges":
        next(hub.cache.rglob("*.incomplete")).write_bytes(
            bytes(9 if trouble == "damaged" else 2**20)
        )
    assert fleetserve("pull", config).exit_code == 0
    assert (partials(hub), pulled_weights()) == ([], WEIGHTS)


def test_a_full_disk_is_one_line_and_leaves_no_part(hub, config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert_one_error(fleetserve("pull", config), "it needs 300.0 kB")
    assert ranges(hub) == []
    ended = run_fleetserve("pull", config, env=env_for(hub), file_bytes=100_000)
    assert_one_error(ended, "cannot store org/repo")
    assert partials(hub) == [] and Source.of(spec("org/repo")).on_disk() is None


@pytest.mark.parametrize("command", ["pull", "plan", "init", "up"])
def test_a_wrong_name_is_one_line_and_leaves_nothing(hub, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.push("org/gguf", {"m-Q8_0.gguf": "weights"})
    for name, cause in (
        ("org/missing", "neither a local path nor on the hub"),
        ("org/gguf:Q4_K_M", "it has m-Q8_0.gguf"),
        ("./not/here", "does not exist"),
        ("", "is empty"),
    ):
        assert_one_error(fleetserve(command, name), cause)
    assert list(tmp_path.iterdir()) == []


def test_a_config_gets_just_what_serving_needs_and_then_asks_the_hub_nothing(hub, config):
    unneeded = {"pytorch_model.bin": "x", "onnx/model.onnx": "x", "README.md": "x"}
    lora = json.dumps({"base_model_name_or_path": "org/base"})
    hub.push("org/repo", MODEL | unneeded)
    hub.push("org/base", MODEL | {"model.safetensors": "base"})
    hub.push("org/gguf", {"m-Q8_0.gguf": "8", "m-Q4_K_M.gguf": "4", "mmproj-Q4_K_M.gguf": "p"})
    for name in ("org/lora", "org/merged"):
        hub.push(name, {"adapter_config.json": lora, "adapter_model.safetensors": name})
    models = {
        "a": {"source": "org/repo", "adapters": {"x": "org/lora"}, "local_files_only": True},
        "b": {"source": "org/gguf:q4_k_m"},
        "c": {"source": "org/merged"},
    }
    config.write_text(
        yaml.safe_dump(document_for({n: m | {"kind": "chat"} for n, m in models.items()}))
    )
    assert fleetserve("pull", config).exit_code == 0
    assert {name for name, _ in hub.downloads} == {
        *MODEL,
        *("m-Q4_K_M.gguf", "adapter_config.json", "adapter_model.safetensors"),
    }
    hub.requests = 0
    for source in ("org/repo", "org/gguf:q4_k_m", "org/merged"):
        assert Source.of(spec(source)).fetch().is_dir()
    assert Source.of(spec("org/lora")).fetch_own().is_dir() and hub.requests == 0


def test_a_cached_model_is_updated_and_stays_if_the_hub_is_down(hub, config):
    fleetserve("pull", config)
    hub.push("org/repo", MODEL | {"model.safetensors": "newer"})
    assert fleetserve("pull", config).exit_code == 0 and pulled_weights() == b"newer"
    hub.fault = lambda *_: 503
    kept = fleetserve("pull", config)
    assert kept.exit_code == 0 and "stays as it is" in kept.stderr


def test_plan_says_whether_a_model_fits_and_what_pull_then_downloads(hub, tiny_chat_folder):
    hub.push_folder("org/tiny", tiny_chat_folder)
    weights_bytes = (tiny_chat_folder / "model.safetensors").stat().st_size

    def cached_bytes():
        return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*"))

    assert "It fits this machine.\nThe download is" in fleetserve("plan", "org/tiny").stdout
    too_small = fleetserve("plan", "org/tiny", "--gpus", 1, "--gpu-memory", "100MiB")
    assert too_small.exit_code == 1 and "The download is" in too_small.stdout
    (size_bytes,) = json.loads(fleetserve("plan", "org/tiny", "--json").stdout)[
        "download_bytes"
    ].values()
    assert (before_bytes := cached_bytes()) < weights_bytes < size_bytes
    assert fleetserve("pull", "org/tiny").exit_code == 0
    assert cached_bytes() - before_bytes == size_bytes
    hub.requests = 0
    assert "Nothing is left to download" in fleetserve("plan", "org/tiny").stdout
    assert hub.requests == 0


def test_a_terminal_gets_a_bar_and_a_log_gets_a_line_for_each_tenth(capsys):
    for is_terminal in (True, False):
        console = Console(force_terminal=is_terminal, force_interactive=is_terminal, width=100)
        with showing_progress(console) as progress:
            for done_bytes in range(1001):
                progress("org/repo/[b]model", done_bytes, 1000)
        shown = capsys.readouterr().out
        assert "[b]model" in shown and ("━" in shown) == ("\x1b" in shown) == is_terminal
    assert len(shown.splitlines()) == 11
