"""The C kernels for each instruction set of this machine, and random weights in any format."""

import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from deployments.executors.weights import Weights
from deployments.kernels.cpu.build import build_kernels, c_compiler
from deployments.models.formats import GGUF_FORMATS

needs_kernels = pytest.mark.skipif(not c_compiler(), reason="needs Linux and gcc")

# The flag of /proc/cpuinfo that each needs, and gcc's options for it.
INSTRUCTION_SETS = {
    "native": ("", []),
    "avx512": ("avx512bw", ["-march=x86-64-v4"]),
    "avx-vnni": ("avx_vnni", ["-march=x86-64-v3", "-mavxvnni"]),
    "avx2": ("avx512bw|avx_vnni", ["-march=x86-64-v3"]),  # on less, it is the native one
    "portable": ("avx2", ["-march=x86-64", "-O1"]),
}
# Where each type's float16 scales are within a block. Random bits there would be infinite.
_SCALES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


@cache
def kernels_for(name):
    needed, options = INSTRUCTION_SETS[name]
    if needed and not {*needed.split("|")} & {*Path("/proc/cpuinfo").read_text().split()}:
        pytest.skip(f"this processor lacks {needed}")
    return build_kernels(options)


def random_blocks(name, outputs, inputs, seed=0):
    """Any bits are valid codes, so these reach values that no quantiser writes."""
    format, rng = GGUF_FORMATS[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    shape = outputs, inputs // format.weights
    blocks = rng.integers(256, size=(*shape, format.block_bytes), dtype=np.uint8)
    blocks[0, 0], blocks[-1, -1] = 255, 128  # the largest products
    if name == "MXFP4":
        blocks[..., 0] = rng.integers(115, 130, shape)
    for at in () if name == "MXFP4" else _SCALES.get(name, (0,)):
        scales = rng.normal(0, 0.01, (*shape, 1)) * rng.choice([1, 1, 1, 1e-3], (*shape, 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return Weights(format, torch.from_numpy(blocks).flatten(1), inputs)
