"""The plain and the C attention on random tensors."""

import pytest
import torch

from deployments.executors.attention import cpu, plain
from deployments.executors.runner import PagedRunner
from tests.support.attention import OPTIONS, check_attention


def runner_on(kernels):
    return lambda forward: PagedRunner(forward, 0, 2000, "cpu", kernels)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("kernels", "dtype", "tolerance"),
    [
        ("auto", torch.float32, 1e-5),
        ("auto", torch.bfloat16, 3e-2),
        ("plain", torch.float32, 1e-5),
        ("plain", torch.bfloat16, 3e-2),
    ],
)
def test_mixed_steps_equal_plain_attention(monkeypatch, kernels, dtype, tolerance, name):
    monkeypatch.setattr(plain, "_MAX_SCORES", 10_000)  # so that long chunks take several slabs
    longest = 900 if name in ("causal", "window") else 200
    check_attention(runner_on(kernels), [longest, 40, 120, 9], OPTIONS[name], dtype, tolerance)


def test_values_may_be_narrower_than_keys():
    check_attention(runner_on("auto"), [80, 9], {}, shapes=((6, 24), (2, 24), (2, 16)))


def test_plain_kernels_never_load_the_c_library(monkeypatch):
    monkeypatch.setattr(cpu, "load_kernels", lambda: pytest.fail("the C kernels were loaded"))
    check_attention(runner_on("plain"), [20], {})
