"""Compiles the C kernels of this folder for this processor, once for each machine.

The library is cached by its sources, flags, compiler and processor.
"""

import logging
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch  # first, so that the kernels share its OpenMP threads
from cffi import FFI

from deployments.files.artifacts import cached_on_machine, file_identity
from deployments.sizing.hardware import c_compiler

logger = logging.getLogger(__name__)

COMPILE_TIMEOUT_S = 180
_FOLDER = Path(__file__).parent
_LIBRARY = "kernels.so"
FLAGS = (
    "-O3",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-trapping-math",
    "-fopenmp",
    "-shared",
    "-fPIC",
)
_PROCESSOR_KEYS = ("model name", "flags", "Features", "CPU part", "isa", "cpu\t")

ffi = FFI()
ffi.cdef((_FOLDER / "abi.h").read_text())

Kernels = Any
"""The library. It has the functions and the constants of abi.h."""


class KernelError(Exception):
    """The kernels cannot be used on this machine. The message says why."""


def load_kernels() -> Kernels | None:
    """None where they cannot be built; `why_no_kernels` then has the reason."""
    return _loaded()[0]


def why_no_kernels() -> str | None:
    return _loaded()[1]


@cache
def _loaded() -> tuple[Kernels | None, str | None]:
    try:
        return build_kernels(), None
    except KernelError as error:
        logger.warning("Using torch's slower CPU kernels in place of Fleetserve's: %s", error)
        return None, str(error)


def build_kernels(extra_flags: Sequence[str] = ()) -> Kernels:
    """Raises KernelError."""
    if (compiler := c_compiler()) is None:
        raise KernelError("the CPU kernels need Linux and gcc")
    return _open(compiler, [*FLAGS, *extra_flags])


def cached_library(compiler: str, flags: Sequence[str]) -> Path:
    """Raises OSError if the cache cannot be used."""
    sources = [path.read_text() for path in sorted(_FOLDER.rglob("*.[ch]"))]
    identity = [sources, flags, file_identity(Path(compiler)), _processor()]
    build = partial(compile_kernels, compiler, flags)
    return cached_on_machine("kernels", identity, build) / _LIBRARY


def _open(compiler: str, flags: Sequence[str]) -> Kernels:
    try:
        return ffi.dlopen(str(cached_library(compiler, flags)))
    except OSError as error:  # a cache that is read-only, damaged or mounted noexec
        logger.warning("Compiling the CPU kernels without their cache: %s", error)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return ffi.dlopen(str(compile_kernels(compiler, flags, Path(folder))))
    except OSError as error:
        raise KernelError(f"the CPU kernels cannot be loaded: {error}") from error


def compile_kernels(compiler: str, flags: Sequence[str], folder: Path) -> Path:
    library = folder / _LIBRARY
    command = [compiler, *flags, *map(str, sorted(_FOLDER.glob("*.c"))), "-o", str(library), "-lm"]
    try:
        subprocess.run(
            command, check=True, capture_output=True, errors="replace", timeout=COMPILE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise KernelError(f"gcc took over {COMPILE_TIMEOUT_S} s for the CPU kernels") from None
    except subprocess.CalledProcessError as error:
        raise KernelError(f"gcc cannot compile the CPU kernels: {error.stderr[:500]}") from None
    return library


def _processor() -> list[str]:
    """What `-march=native` depends on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({line for line in lines if line.startswith(_PROCESSOR_KEYS)})


def pointer(tensor: torch.Tensor | None) -> Any:
    """Its address, for a field or an argument of any pointer type. It must outlive the call."""
    return ffi.NULL if tensor is None else ffi.cast("void *", tensor.data_ptr())
