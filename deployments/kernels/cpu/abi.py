"""The structs and enums of the C kernels. Each class has its struct's name and fields."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any

CHUNK = 32
"""The inputs of a linear layer are padded to a multiple of this."""


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    Q8 = 3
    BFLOAT16_DOT = 4


ACTIVATIONS = {"silu": 3, "gelu": 4, "gelu_tanh": 5}
"""Their values of `Finish`."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Weights(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels bias scales"),
        *_fields(c_int64, "inputs outputs"),
        ("format", c_int),
    )


class Token(Structure):
    _fields_ = _fields(c_int64, "row table end")


class Spans(Structure):
    _fields_ = (*_fields(c_void_p, "tokens span_bounds cells"), ("span_count", c_int64))


class Attention(Structure):
    _fields_ = (
        ("spans", Spans),
        *_fields(c_int64, "heads kv_heads size"),
        *_fields(c_void_p, "query keys values"),
        *_fields(c_int64, "row_stride cell_stride head_stride"),
        ("out", c_void_p),
        ("window", c_int64),
        ("scale", c_float),
        ("format", c_int),
    )


class Norm(Structure):
    _fields_ = _fields(c_void_p, "weight bias")


class Layer(Structure):
    _fields_ = (
        ("projections", c_void_p * 3),
        *_fields(c_void_p, "output gate up down"),
        *_fields(Norm, "attention_norm mlp_norm query_norm key_norm"),
        ("window", c_int64),
    )


class Stack(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_int64, "count heads kv_heads size"),
        ("activation", c_int),
        ("epsilon", c_float),
        *_fields(c_int, "centred norm_first cache_format"),
    )


class Step(Structure):
    _fields_ = (
        *_fields(c_void_p, "x spare qkv attended inner room wanted"),
        ("spans", Spans),
        *_fields(c_int64, "rows wanted_count"),
        *_fields(c_void_p, "cos sin new_cells"),
        ("cache", POINTER(c_void_p)),
        ("cache_cells", c_int64),
    )


def bind(library: ctypes.CDLL) -> str | None:
    """Declares the functions' arguments. Returns what differs between these structs and C's."""
    library.linear.argtypes = (POINTER(Weights), c_void_p, c_void_p, c_void_p, c_int64, c_int)
    library.attention.argtypes = (POINTER(Attention), c_int)
    library.run_layers.argtypes = (POINTER(Stack), POINTER(Step), c_int)
    for struct in (Weights, Token, Spans, Attention, Norm, Layer, Stack, Step):
        in_c = c_int64.in_dll(library, f"sizeof_{struct.__name__}").value
        if in_c != (here := ctypes.sizeof(struct)):
            return f"{struct.__name__} has {in_c} bytes in C and {here} in Python"
    return None
