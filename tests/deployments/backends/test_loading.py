"""A replica holds torch to its share. The GPU is a stand-in that records what it is told."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from deployments.backends.hf import generate as transformers_lm
from deployments.backends.loading import load_model
from deployments.errors import LoadError
from deployments.protocol.specs import ChatSpec
from tests.support.models import cpu_share

SPEC = ChatSpec(source="any")
GPU_BYTES = 24 * 2**30


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    """It loads nothing, and returns the threads that it was given."""
    monkeypatch.setattr(transformers_lm, "load", lambda spec, share: torch.get_num_threads())


def on_gpu(num_gpus):
    return replace(cpu_share(num_gpus=num_gpus), device="cuda")


def test_threads_follow_the_share():
    assert [load_model(SPEC, [cpu_share(threads=n)]).model for n in (1, 3)] == [1, 3]


@pytest.mark.parametrize(
    ("num_gpus", "limits_bytes"), [(0.25, [GPU_BYTES / 4 - 600 * 2**20]), (1, [])]
)
def test_part_of_a_gpu_limits_torch_to_it_less_the_context(monkeypatch, num_gpus, limits_bytes):
    fractions, gpu = [], SimpleNamespace(total_memory=GPU_BYTES)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    load_model(SPEC, [on_gpu(num_gpus)])
    assert [each * GPU_BYTES for each in fractions] == pytest.approx(limits_bytes)


def test_a_gpu_that_torch_cannot_use_fails_with_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match="Install a CUDA build of torch, or set `device: cpu`"):
        load_model(SPEC, [on_gpu(0.5)])
