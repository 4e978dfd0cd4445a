"""What can be shown of the Triton kernels on a CPU: their results, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
import triton
from triton.backends.compiler import GPUTarget

from deployments.kernels.cuda.int8_linear import int8_linear
from deployments.kernels.cuda.nucleus import search_nucleus
from deployments.kernels.cuda.paged_attention import (
    LONG_SPAN_TOKENS,
    SHORT_SPAN_TOKENS,
    paged_attention,
)

pytestmark = pytest.mark.slow
GENERATIONS = [80, 89, 90]
SHARED_MEMORY_BYTES = 99 << 10  # the least of any GPU since sm_80


def test_the_gpu_tests_pass_in_tritons_interpreter():
    """In another process, because Triton reads the variable as it is imported."""
    tests = ["tests/gpu/test_kernels.py", "tests/gpu/test_native_runner.py"]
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
    ("generation", "dtype", "size", "span_tokens", "has_extras"),
    [
        *((each, torch.bfloat16, 128, SHORT_SPAN_TOKENS, False) for each in GENERATIONS),
        (80, torch.float16, 128, LONG_SPAN_TOKENS, False),
        (89, torch.float32, 64, LONG_SPAN_TOKENS, False),
        (89, torch.bfloat16, 256, LONG_SPAN_TOKENS, True),
        (90, torch.bfloat16, 64, LONG_SPAN_TOKENS, True),
    ],
)
def test_attention_compiles_once_for_any_lengths(compiled, dtype, size, span_tokens, has_extras):
    keys, tables = torch.empty(9, 8, size, dtype=dtype), torch.empty(2, 9, dtype=torch.int32)
    options = {"softcap": 50.0, "sinks": torch.empty(32, dtype=dtype)} if has_extras else {}
    for rows, programs, window in (1, 1000, None), (16, 1, 1):
        query, spans = (
            torch.empty(rows, 32, size, dtype=dtype),
            torch.empty(rows, 4, dtype=torch.long),
        )
        plan = spans, tables, span_tokens, programs
        paged_attention(query, keys, keys, *plan, window=window, **options)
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
