"""What can be shown of the Triton kernels on a CPU: their results, and that they compile."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
import triton
from triton.backends.compiler import GPUTarget

from deployments.kernels.cuda.add_norm import add_norm
from deployments.kernels.cuda.gated_activation import gated_activation
from deployments.kernels.cuda.gathered_low_rank import add_low_rank
from deployments.kernels.cuda.int8_linear import int8_linear
from deployments.kernels.cuda.nucleus import search_nucleus
from deployments.kernels.cuda.paged_attention import (
    LONG_SPAN_TOKENS,
    SHORT_SPAN_TOKENS,
    paged_attention,
)
from deployments.kernels.cuda.rotate_and_store import rotate_and_store
from deployments.models.description import Attention, Matrix, Norm, Rotary

pytestmark = pytest.mark.slow
GENERATIONS = [80, 89, 90]
SHARED_MEMORY_BYTES = 99 << 10  # the least of any GPU since sm_80


def test_the_gpu_tests_pass_in_tritons_interpreter():
    """In another process, because Triton reads the variable as it is imported."""
    tests = [f"tests/gpu/test_{name}.py" for name in ("kernels", "fused_kernels", "fused_models")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "--tb=short", *tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout


@pytest.fixture
def compiled(monkeypatch, generation):
    """Each launch is specialised and compiled by Triton, and stops short of the GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: generation,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", generation, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *args, **options):
        kernels.append(run(self, *args, **options | {"warmup": True}))
        assert kernels[-1].asm["cubin"]
        assert kernels[-1].metadata.shared <= SHARED_MEMORY_BYTES

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


@pytest.mark.parametrize(
    ("generation", "dtype", "size", "span_tokens", "options"),
    [
        *((each, torch.bfloat16, 128, SHORT_SPAN_TOKENS, {}) for each in GENERATIONS),
        (80, torch.float32, 64, LONG_SPAN_TOKENS, {}),
        (89, torch.float16, 64, LONG_SPAN_TOKENS, {"causal": False, "bias": torch.empty(32, 256)}),
        (89, torch.bfloat16, 256, LONG_SPAN_TOKENS, {"softcap": 50.0, "sinks": torch.empty(32)}),
        (89, torch.bfloat16, 128, LONG_SPAN_TOKENS, {}),
        (90, torch.bfloat16, 128, LONG_SPAN_TOKENS, {}),
    ],
)
def test_attention_compiles_once_for_any_lengths(compiled, dtype, size, span_tokens, options):
    keys, tables = torch.empty(9, 8, size, dtype=dtype), torch.empty(2, 9, dtype=torch.int32)
    for rows, programs, window in (1, 1000, None), (16, 1, 1):
        query, spans = (
            torch.empty(rows, 32, size, dtype=dtype),
            torch.empty(rows, 5, dtype=torch.long),
        )
        plan = spans, tables, span_tokens, programs
        paged_attention(query, keys, keys, query, *plan, window=window, **options)
    split, merge, whole = compiled
    assert split is whole
    assert merge.name == "merge_kernel"


@pytest.mark.parametrize(("generation", "rows"), [(80, 1), (89, 64), (90, 16)])
def test_int8_compiles_for_tensor_cores(compiled, rows):
    codes = torch.empty(64, 256, dtype=torch.int8)
    int8_linear(torch.empty(rows, 256, dtype=torch.bfloat16), codes, torch.empty(64))
    assert "mma" in compiled[0].asm["ptx"]


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_nucleus_search_compiles_once_for_any_vocabulary(compiled):
    for rows, width in (1, 64), (5, 151_936):
        search_nucleus(torch.empty(rows, width), torch.empty(rows, 1))
    assert compiled[0] is compiled[1]


def bfloat16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def indexes(rows):
    """A step's lie end to end, so they may start at any address."""
    return torch.empty(4 * rows, dtype=torch.long)[rows:]


def assert_once_with_wide_loads(compiled):
    """For any count of rows: a second compilation would stall a running step."""
    first, second = compiled[: len(compiled) // 2], compiled[len(compiled) // 2 :]
    assert first == second
    assert all(re.search(r"ld\.global\.v4|cp\.async", each.asm["ptx"]) for each in first)


@pytest.mark.parametrize(("generation", "centred"), [(80, False), (89, True), (90, False)])
def test_add_and_norm_compiles(compiled, centred):
    for x in (bfloat16(rows, 5120) for rows in (1, 16)):
        add_norm(x, x, x[0], x[0] if centred else None, 1e-6, centred)
        add_norm(x, None, x[0].float(), None, 1e-6, centred)
    assert_once_with_wide_loads(compiled)


@pytest.mark.parametrize(
    ("generation", "activation"),
    [(80, "gelu"), (89, "gelu_tanh"), (90, "silu"), (90, "clamped_silu")],
)
def test_the_gated_activation_compiles(compiled, activation):
    for rows in (1, 16):
        gated_activation(bfloat16(rows, 2 * 12288), activation)
    assert_once_with_wide_loads(compiled)


@pytest.mark.parametrize(
    ("generation", "rotary", "has_keys"),
    [
        (80, None, True),
        (89, Rotary((1.0,) * 24, interleaved=True), True),
        (89, Rotary((1.0,) * 64), False),
        (90, Rotary((1.0,) * 64), True),
    ],
)
def test_the_rotation_compiles(compiled, rotary, has_keys):
    query, key = (Matrix("", range(heads * 128), 8, heads * 128) for heads in (32, 8))
    key, norm = key if has_keys else None, rotary and Norm(128, 1e-6)
    a = Attention(query, key, key, query, 32, 8, 128, 1, 0, rotary, norm, norm)
    for rows in (1, 16):
        qkv, layer = bfloat16(rows, (32 + 16 * has_keys) * 128), bfloat16(rows, 8, 128)
        gains, angles = [norm and bfloat16(128)] * 2, [rotary and bfloat16(rows, 2, 64)] * 2
        rotate_and_store(a, qkv, [*gains, None], angles, key and (layer, layer), indexes(rows))
    assert_once_with_wide_loads(compiled)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_adapters_kernels_compile_for_tensor_cores(compiled):
    for rows in (1, 16):
        spans = indexes(rows).view(rows, 3)
        add_low_rank(spans, bfloat16(rows, 6144), bfloat16(rows, 4096), rows, (4096, 1024, 1024))
    assert_once_with_wide_loads(compiled)
    assert all("mma" in each.asm["ptx"] for each in compiled)
