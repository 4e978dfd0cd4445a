"""Whatever happens to a model's files after a deploy, a load gets the deployed ones or none."""

import mmap
import os
import shutil
import sys

import pytest

from deployments.errors import LoadError
from deployments.files import pins
from deployments.files.pins import MappedFiles, Pin
from deployments.files.sources import Source
from tests.deployments.files.test_sources import EMBEDDER, MODEL, adapter_for, write
from tests.support.planning import spec


def check(pin, model):
    with pin.checking(model):
        pass


@pytest.fixture
def lora(tmp_path):
    base = write(tmp_path / "base", EMBEDDER | {"modeling.py": ""})
    return spec(write(tmp_path / "lora", adapter_for(base)), "embedding", trust_remote_code=True)


@pytest.mark.parametrize(
    "name",
    [
        *("lora/adapter_model.safetensors", "lora/tokenizer.json", "base/model.safetensors"),
        *("base/tokenizer.json", "base/2_Dense/model.safetensors", "base/modeling.py"),
        "base/additional_chat_templates/tool_use.jinja",
    ],
)
def test_a_file_that_changes_or_appears_is_refused_until_it_is_undone(tmp_path, lora, name):
    pin, path = Pin.of(lora), tmp_path / name
    old = path.read_bytes() if path.exists() else None
    write(tmp_path, {name: "[]"})
    with pytest.raises(LoadError, match=f"{path.name} of .* has changed since the deploy"):
        check(pin, lora)
    path.unlink() if old is None else path.write_bytes(old)
    write(tmp_path, {"base/eval_results.json": "{}", "lora/log.txt": ""})
    check(pin, lora)


def test_a_file_that_goes_or_changes_during_the_load_is_refused(tmp_path, lora):
    pin = Pin.of(lora)
    with pytest.raises(LoadError, match="while it was loading"), pin.checking(lora):
        (tmp_path / "base/tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"tokenizer\.json of .* is gone"):
        check(pin, lora)


def test_a_large_file_is_sampled_and_may_be_a_copy_on_another_node(tmp_path, monkeypatch):
    weights = write(tmp_path, {"m.gguf": ""}) / "m.gguf"
    os.truncate(weights, 2 * pins.WHOLE_FILE_BYTES)
    pin = Pin.of(model := spec(weights))
    os.utime(weights, (1, 1))
    with pytest.raises(LoadError, match="has changed"):
        check(pin, model)
    monkeypatch.setattr(pins.socket, "gethostname", lambda: "another node")
    check(pin, model)
    with weights.open("r+b") as file:
        file.seek(pins.WHOLE_FILE_BYTES)
        file.write(b"1" * 2**17)
    with pytest.raises(LoadError, match="has changed"):
        check(pin, model)


def test_a_node_without_the_files_gets_the_deployed_commits_of_branches_that_moved(hub):
    hub.push("org/base", MODEL)
    hub.push("org/lora", adapter_for("org/base"))
    pin = Pin.of(model := spec("org/lora"))
    hub.push("org/base", MODEL | {"model.safetensors": "new"})
    hub.push("org/lora", adapter_for("org/base") | {"tokenizer.json": "new"})
    shutil.rmtree(hub.cache)
    for chosen, text in ((model, "new"), (pin.apply(model), "{}")):
        folder = Source.of(chosen).fetch()
        assert {(folder / n).read_text() for n in ("model.safetensors", "tokenizer.json")} == {text}


def test_a_model_that_was_deployed_once_deploys_again_without_the_hub(hub):
    hub.push("org/repo", {"m.gguf": ""})
    pin = Pin.of(spec("org/repo"))
    Source.of(pin.apply(spec("org/repo"))).fetch()
    assert Pin.of(spec("org/repo", local_files_only=True)) == pin


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_a_write_into_a_mapped_file_reaches_loaded_weights(tmp_path):
    weights = write(tmp_path, {"m.gguf": "old", "next": "new"}) / "m.gguf"
    os.utime(weights, (1, 1))
    copied = MappedFiles(spec(weights))
    with weights.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
        mapped = MappedFiles(spec(weights))
        weights.write_text("new")
        assert memory[:] == b"new"
        copied.check()
        with pytest.raises(LoadError, match="overwritten"):
            mapped.check()
        mapped = MappedFiles(spec(weights))
        (tmp_path / "next").replace(weights)
        mapped.check()
