"""What can be shown of the Triton kernels on a CPU: their results, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from deployments.kernels.cuda import int8_linear, paged_attention  # noqa: E402

pytestmark = pytest.mark.slow
GENERATIONS = [80, 89, 90]
SHARED_MEMORY_BYTES = 64 << 10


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


def compile_for(generation, kernel, types, constants, **options):
    """Arguments that `types` leaves out are integers. Pointers are aligned, as torch's are."""
    signature = {
        n: "constexpr" if n in constants else types.get(n, "i32") for n in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", generation, 32), options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY_BYTES


@pytest.mark.parametrize(
    ("generation", "dtype", "size", "span_tokens", "has_extras"),
    [
        *((each, "bf16", 128, paged_attention.SHORT_SPAN_TOKENS, False) for each in GENERATIONS),
        (80, "fp16", 128, paged_attention.LONG_SPAN_TOKENS, False),
        (89, "bf16", 256, paged_attention.LONG_SPAN_TOKENS, True),
        (90, "bf16", 64, paged_attention.LONG_SPAN_TOKENS, True),
    ],
)
def test_attention_compiles(generation, dtype, size, span_tokens, has_extras):
    types = dict.fromkeys(["query", "keys", "values", "out", "sinks"], f"*{dtype}")
    types |= {"partials": "*fp32", "spans": "*i64", "tables": "*i32", "scale": "fp32"}
    constants = paged_attention.tile_constants(32, 8, size, size, 2, span_tokens)
    constants |= {"SOFTCAP": 50.0 * has_extras, "HAS_SINKS": has_extras}
    compile_for(generation, paged_attention.attention_kernel, types, constants, num_stages=2)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_merge_and_int8_compile(generation):
    constants = {"VALUE_SIZE": 128, "BLOCK_SPLITS": 16, "BLOCK_VALUE_SIZE": 128}
    types = {"partials": "*fp32", "out": "*bf16", "x": "*bf16", "codes": "*i8", "scales": "*fp32"}
    compile_for(generation, paged_attention.merge_kernel, types, constants)
    constants = {"BLOCK_ROWS": 16, **int8_linear.BLOCKS}
    compile_for(generation, int8_linear.int8_linear_kernel, types, constants)
