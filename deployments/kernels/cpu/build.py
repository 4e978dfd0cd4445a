"""Compiles the C kernels of this folder for this very CPU, once per process, in about a second."""

import ctypes
import logging
import subprocess
import tempfile
from collections.abc import Collection
from functools import cache
from pathlib import Path

import torch  # noqa: F401  # first, so that the kernels share its OpenMP threads

from deployments.hardware import c_compiler

logger = logging.getLogger(__name__)

_SOURCES = sorted(Path(__file__).parent.glob("*.c"))
_FLAGS = (
    "-O3",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-trapping-math",
    "-fopenmp",
    "-shared",
    "-fPIC",
)


@cache
def load_kernels() -> ctypes.CDLL | None:
    """None, with a warning that says why, where they cannot be built."""
    if (compiler := c_compiler()) is None:
        cause = "they need Linux and gcc"
    else:
        try:
            with tempfile.TemporaryDirectory() as folder:
                library = Path(folder) / "kernels.so"
                command = [compiler, *_FLAGS, *map(str, _SOURCES), "-o", str(library), "-lm"]
                subprocess.run(command, check=True, capture_output=True, text=True)
                return ctypes.CDLL(str(library))
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or str(error)
    logger.warning("Using torch's slower CPU kernels in place of Fleetserve's: %s", cause)
    return None


def is_builtin(model: object, families: Collection[str]) -> bool:
    """Whether the model's code is transformers' own for one of these, not a namesake's."""
    return type(model).__module__ in {f"transformers.models.{x}.modeling_{x}" for x in families}
