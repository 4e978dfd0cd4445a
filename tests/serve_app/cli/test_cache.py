import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from deployments.files.artifacts import cached_artifact, cached_on_machine
from deployments.files.folders import machine_cache, model_cache
from deployments.files.sources import Source
from tests.support.commands import assert_one_error, fleetserve
from tests.support.planning import spec

MODEL = {"config.json": "{}", "tokenizer.json": "[]", "model.safetensors": "w" * 996}
SERVE = """
import sys
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
print(cached_artifact(Source(repo_id="org/a"), "gguf", 1, {}, None), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def caches(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine"))
    for name in ("org/a", "org/b"):
        hub.push(name, MODEL)
        cached_artifact(Source(repo_id=name), "gguf", 1, {}, write(300))
    cached_on_machine("kernels", 1, write(20))


def write(size_bytes):
    return lambda folder: (folder / "out").write_bytes(bytes(size_bytes))


def listed():
    rows = json.loads(fleetserve("cache", "--json").stdout)
    return {(row["model"], row["kind"]): row["size_bytes"] for row in rows}


@contextmanager
def serving_a(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVE], **pipes) as replica:
        assert replica.stdout.readline()
        yield


def test_it_lists_the_size_of_downloads_and_of_derived_files():
    sizes = listed()
    assert (sizes.pop(("org/a", "gguf")), sizes.pop((None, "kernels"))) == (300, 20)
    assert 1000 <= sizes["org/a", "download"] < 2000 and len(sizes) == 3
    assert "org/a gguf 300 bytes" in " ".join(fleetserve("cache").stdout.split())


def test_clean_removes_only_derived_files_and_follows_no_link(tmp_path):
    (mine := tmp_path / "mine" / "deep" / "deeper").mkdir(parents=True)
    (mine / "thesis").write_text("mine")
    (foreign := tmp_path / "assets" / "datasets" / "x" / "y").mkdir(parents=True)
    entry = cached_on_machine("kernels", 1, None)
    for folder in (entry, entry.parent, machine_cache(), model_cache(), model_cache("gguf")):
        (folder / "link").symlink_to(tmp_path / "mine")
    assert fleetserve("cache", "clean").stdout == "Removed 620 bytes.\n"
    assert set(listed()) == {("org/a", "download"), ("org/b", "download")}
    assert (mine / "thesis").exists() and foreign.exists()


def test_rm_removes_the_named_model_and_a_wrong_name_removes_nothing(hub, tmp_path):
    before = listed()
    for wrong in ("org", "org/A", "org/*", "..", "/", "", "org/a:Q8_0", tmp_path):
        assert_one_error(fleetserve("cache", "rm", "org/a", wrong), "is not in the cache")
    assert listed() == before
    (tmp_path / "mine").write_text("mine")
    (Source(repo_id="org/a").fetch() / "link").symlink_to(tmp_path / "mine")
    assert listed() == before
    assert fleetserve("cache", "rm", "org/a").exit_code == 0
    assert {model for model, _ in listed()} == {"org/b", None} and (tmp_path / "mine").exists()


def test_rm_of_one_gguf_type_keeps_the_others_and_of_a_local_model_keeps_its_folder(hub, tmp_path):
    hub.push("org/gguf", {"m-Q8_0.gguf": "8" * 800, "m-Q4_0.gguf": "4" * 400})
    large, small = (Source.of(spec(f"org/gguf:{kind}")) for kind in ("Q8_0", "Q4_0"))
    large.fetch(), small.fetch()
    assert fleetserve("cache", "rm", "org/gguf:Q8_0").stdout == "Removed 800 bytes.\n"
    assert small.on_disk() and not large.on_disk()
    assert len(list(hub.cache.glob("models--org--gguf/blobs/*"))) == 1

    (local := tmp_path / "local").mkdir()
    (local / "model.safetensors").write_text("mine")
    cached_artifact(Source(local), "onnx", 1, {}, write(50))
    assert fleetserve("cache", "rm", local).stdout == "Removed 50 bytes.\n"
    assert (local / "model.safetensors").exists()


def test_what_another_process_serves_from_stays(hub, monkeypatch):
    with serving_a(hub, monkeypatch):
        assert_one_error(fleetserve("cache", "rm", "org/b", "org/a"), "org/a is in use")
        assert "Kept 300 bytes that is in use" in fleetserve("cache", "clean").stdout
        assert set(listed()) == {("org/a", "download"), ("org/a", "gguf"), ("org/b", "download")}
    assert fleetserve("cache", "rm", "org/a").exit_code == 0
