import os
import subprocess
import sys
from pathlib import Path

import pytest

from deployments.errors import LoadError
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source

# Asks for the entry. Its build reports, then waits to be told to finish.
REPLICA = """
import sys
from pathlib import Path
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source

def build(folder):
    (folder / "first").write_text("half")
    print("building", flush=True)
    input()
    (folder / "second").write_text("whole")

print("ready", flush=True)
print(cached_artifact(Source(Path(sys.argv[1])), "test", 1, {}, build), flush=True)
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    assets = str(tmp_path / "assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", assets)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", assets)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.safetensors").write_text("weights")
    (folder / "config.json").write_text("{}")
    return Source(folder)


@pytest.fixture
def start_replica(source):
    started = []

    def start():
        command = [sys.executable, "-c", REPLICA, str(source.folder)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[3], **pipes))
        assert started[-1].stdout.readline() == "ready\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def entry(source, version=1, **settings):
    return cached_artifact(source, "test", version, settings, lambda to: (to / "out").touch())


def test_an_entry_is_built_once(source):
    first = entry(source)
    assert (first / "out").is_file()
    assert cached_artifact(source, "test", 1, {}, lambda _: pytest.fail("built again")) == first


def test_settings_version_and_model_files_are_in_the_key(source):
    entries = [entry(source), entry(source, bits=4), entry(source, version=2)]
    os.utime(source.folder / "model.safetensors", ns=(1, 1))
    entries.append(entry(source))
    (source.folder / "config.json").write_text('{"changed": true}')
    entries.append(entry(source))
    assert len(set(entries)) == len(entries)
    (source.folder / "train.log").write_text("step 1")
    assert entry(source) == entries[-1]


def test_a_hub_model_is_keyed_by_its_commit(source):
    by_branch = Source(repo_id="openai-community/gpt2")
    by_commit = Source(repo_id=by_branch.repo_id, revision=by_branch.fetch().name)
    assert entry(by_branch) == entry(by_commit)


def test_a_failed_build_leaves_nothing(source, tmp_path):
    def fill_the_disk(folder):
        (folder / "half").touch()
        raise OSError("No space left on device")

    with pytest.raises(LoadError, match=r"No space left.*HF_ASSETS_CACHE"):
        cached_artifact(source, "test", 1, {}, fill_the_disk)
    assert not list(tmp_path.rglob("half"))
    assert [path.name for path in entry(source).iterdir()] == ["out"]


def test_two_processes_build_once(start_replica):
    first = start_replica()
    assert first.stdout.readline() == "building\n"
    second = start_replica()
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(0.5)
    folder = first.communicate("\n")[0]
    assert second.communicate("\n")[0] == folder  # and no "building"
    assert (Path(folder.strip()) / "second").read_text() == "whole"


def test_a_killed_builder_blocks_nobody(source, start_replica):
    builder = start_replica()
    assert builder.stdout.readline() == "building\n"
    builder.kill()
    assert [path.name for path in entry(source).iterdir()] == ["out"]
