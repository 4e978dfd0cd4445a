"""The weight formats. Each has a value of `Format` in kernels/cpu/abi.h, and a product there.

A row of a matrix is a run of blocks. The GGUF types keep their layout, so the kernels read a file
where it is mapped. `executors/weights.py` expands any of them to floats.
"""

from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

GROUP = 32
"""Integer products take this many inputs at a time, and round them with one scale."""


class Format(NamedTuple):
    name: str
    weights: int  # in a block
    block_bytes: int

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.weights * self.block_bytes


_GGUF_NAMES = (
    *("F32", "F16", "BF16"),
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
GGUF_FORMATS = {
    name: Format(name, *GGML_QUANT_SIZES[GGMLQuantizationType[name]]) for name in _GGUF_NAMES
}

INT8 = Format("INT8", 1, 1)
"""`quantization: int8`: signed codes, with one scale for each row."""
INT16 = Format("INT16", 1, 2)
"""A vision tower's in a 16-bit dtype: the same, with about the precision of float16."""
INT4 = GGUF_FORMATS["Q4_1"]
"""`quantization: int4`."""

ZERO_POINT_BITS = 9


def zero_point_format(bits: int, group_size: int) -> Format:
    """GPTQ, AWQ and compressed-tensors: weight = (code - zero point) × scale.

    A block starts with its float32 scale, whose last ZERO_POINT_BITS are the zero point. Its 4-bit
    codes lie as Q4_0's do, GROUP after GROUP.
    """
    return Format(f"U{bits}", group_size, 4 + group_size * bits // 8)
