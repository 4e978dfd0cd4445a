"""The kernels' cache, and what a model runs on when they cannot be built or are wrong."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from deployments.backends.hf.described import load_pooled
from deployments.engine.interfaces import Chunk
from deployments.executors import packed_linear
from deployments.kernels.cpu import build
from deployments.protocol.specs import EmbeddingSpec
from tests.support.families import served, tiny
from tests.support.kernels import needs_kernels
from tests.support.models import cpu_share, plain_logits
from tests.support.runner_suite import random_tokens

pytestmark = needs_kernels


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A script that hands out the library built already, and notes each call in `calls`."""
    built, script = build.cached_library(build.c_compiler(), build.FLAGS), tmp_path / "gcc"
    script.write_text(
        f"#!/bin/sh\necho >> {tmp_path}/calls\n"
        f'while [ "$1" != -o ]; do shift; done\ncp {built} "$2"'
    )
    script.chmod(0o755)
    shutil.copytree(build._FOLDER, tmp_path / "sources")
    monkeypatch.setattr(build, "_FOLDER", tmp_path / "sources")
    monkeypatch.setattr(build, "c_compiler", lambda: str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return script


def test_it_is_compiled_again_only_for_another_source_compiler_or_processor(compiler, monkeypatch):
    def compilations():
        build.build_kernels()
        return len(compiler.with_name("calls").read_text())

    assert [compilations(), compilations()] == [1, 1]
    (build._FOLDER / "team.h").write_text("// edited")
    assert compilations() == 2
    compiler.write_text(compiler.read_text() + "\n")
    assert compilations() == 3
    monkeypatch.setattr(build, "_processor", lambda: ["another"])
    assert [compilations(), compilations()] == [4, 4]


def test_a_cache_that_cannot_be_written_costs_only_time(compiler, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build.build_kernels().panel_columns >= 8


@pytest.mark.parametrize(
    ("script", "cause"), [("exec sleep 30", "took over 0.5 s"), ("echo bad >&2; false", ": bad")]
)
def test_a_compiler_that_hangs_or_fails_is_named(compiler, tmp_path, monkeypatch, script, cause):
    compiler.write_text(f"#!/bin/sh\n{script}")
    monkeypatch.setattr(build, "COMPILE_TIMEOUT_S", 0.5 if "sleep" in script else 60)
    with pytest.raises(build.KernelError, match=cause):
        build.build_kernels()
    assert not [path for path in (tmp_path / "cache").glob("*/*/*") if Path.is_dir(path)]


def break_kernel(monkeypatch, name, stand_in):
    real = build.load_kernels()
    faulty = type("Kernels", (), {"__getattr__": lambda _, key: getattr(real, key)})()
    setattr(faulty, name, stand_in)
    monkeypatch.setattr(packed_linear, "load_kernels", lambda: faulty)


def check_serves(folder, cause):
    (model := tiny("llama")).save_pretrained(folder)
    loaded, text = served(folder), random_tokens(0, 9)
    assert loaded.execution.info()["kernels"] == "plain"
    assert loaded.execution.layers == "torch" and cause in loaded.execution.reasons[0]
    logits = loaded.runner.forward([Chunk(0, 0, text, 9)])
    torch.testing.assert_close(logits, plain_logits(model, text), atol=2e-4, rtol=0)


def test_a_wrong_product_gives_way_to_torch(monkeypatch, tmp_path):
    def zeros(weights, x, room, y, rows, finish, threads):
        size = 4 * rows * weights.outputs
        build.ffi.memmove(y, bytes(size), size)  # fresh memory may hold a right answer

    break_kernel(monkeypatch, "linear", zeros)
    check_serves(tmp_path, "products were off")


def test_a_wrong_executor_gives_way_to_torch_or_to_transformers(monkeypatch, tmp_path):
    break_kernel(monkeypatch, "run_model", lambda *_: None)
    check_serves(tmp_path, "its logits were off")
    tiny("bert", AutoModel).save_pretrained(folder := tmp_path / "bert")
    spec = EmbeddingSpec(source=str(folder))
    built, execution = load_pooled(lambda *_: 1, "none", AutoModel, folder, spec, cpu_share())
    assert (built, execution.layers) == (None, "transformers")
    assert "its states were off" in execution.reasons[0]


def test_without_a_compiler_torch_runs_it_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "c_compiler", lambda: None)
    monkeypatch.setattr(build, "_loaded", build._loaded.__wrapped__)
    check_serves(tmp_path, "gcc")
