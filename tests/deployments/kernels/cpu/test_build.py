"""The kernels' cache, and what a model runs on when they cannot be built or are wrong."""

import ctypes
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from deployments.backends.hf.fused_encoder import accelerate_encoder
from deployments.backends.native.fused_gpt import accelerate_gpt
from deployments.backends.native.gpt import Gpt, GptConfig
from torch import nn
from transformers import AutoConfig, AutoModel

from deployments.executors import packed_linear
from deployments.executors.packed_linear import pack_model
from deployments.kernels.cpu import abi, build
from tests.deployments.kernels.cpu.test_kernels import needs_kernels
from tests.support.models import TINY, cpu_share

pytestmark = needs_kernels


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A script that hands out the library built already, and notes each call in `calls`."""
    built, script = build.load_kernels()._name, tmp_path / "gcc"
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
    assert packed_linear.linear_fault(build.build_kernels()) is None


@pytest.mark.parametrize(
    ("script", "cause"), [("exec sleep 30", "took over 0.5 s"), ("echo bad >&2; false", ": bad")]
)
def test_a_compiler_that_hangs_or_fails_is_named(compiler, tmp_path, monkeypatch, script, cause):
    compiler.write_text(f"#!/bin/sh\n{script}")
    monkeypatch.setattr(build, "COMPILE_TIMEOUT_S", 0.5 if "sleep" in script else 60)
    with pytest.raises(build.KernelError, match=cause):
        build.build_kernels()
    assert not [path for path in (tmp_path / "cache").glob("*/*/*") if Path.is_dir(path)]


def test_a_struct_of_another_size_than_in_c_is_refused(monkeypatch):
    monkeypatch.setattr(abi, "Norm", type("Norm", (ctypes.Structure,), {"_fields_": []}))
    with pytest.raises(build.KernelError, match="Norm has 16 bytes in C and 0 in Python"):
        build.build_kernels()


def break_kernel(monkeypatch, name, stand_in):
    faulty = ctypes.CDLL(build.load_kernels()._name)
    abi.bind(faulty)
    setattr(faulty, name, stand_in)
    monkeypatch.setattr(packed_linear, "load_kernels", lambda: faulty)


def test_a_wrong_product_leaves_the_model_unpacked(monkeypatch):
    def zeros(weights, x, room, y, rows, threads):
        ctypes.memset(y, 0, 4 * rows * weights.outputs)  # fresh memory may hold a right answer

    break_kernel(monkeypatch, "linear", zeros)
    model = nn.Sequential(nn.Linear(32, 32))
    kernels, reason = pack_model(model, cpu_share())
    assert (kernels, type(model[0])) == ("plain", nn.Linear) and "products were off" in reason


def test_wrong_fused_layers_give_way_to_the_models_own(monkeypatch):
    break_kernel(monkeypatch, "run_layers", lambda *_: None)
    torch.manual_seed(0)
    gpt = Gpt(GptConfig(128, 32, 2, 4, 64, 128, "tanh", 1e-5))
    forward, report = accelerate_gpt(gpt, cpu_share(), exact=True)
    assert forward is gpt and "not fused: its logits were off" in report.reason
    bert = AutoModel.from_config(AutoConfig.for_model("bert", **TINY)).eval()
    encoder, report = accelerate_encoder(bert, cpu_share())
    assert encoder is None and "not fused: its states were off" in report.reason


def test_plain_turns_them_off():
    gpt = Gpt(GptConfig(128, 32, 2, 4, 64, 128, "tanh", 1e-5))
    forward, report = accelerate_gpt(gpt, replace(cpu_share(), kernels="plain"), exact=True)
    assert (forward, type(gpt.lm_head)) == (gpt, nn.Linear)
    assert report == ("plain", "the config says `kernels: plain`")
