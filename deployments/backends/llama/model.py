"""Opens a GGUF file in llama.cpp, and turns llama.cpp's log into the text of our errors."""

import ctypes
import os
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import llama_cpp

from deployments.errors import LoadError
from deployments.files.artifacts import cached_on_machine, file_identity
from deployments.protocol.specs import Device

_ERROR_LEVEL = 4  # ggml.h; the bindings number the levels wrongly
_errors: deque[str] = deque(maxlen=4)  # llama.cpp has one log for the whole process

# Reads the header and builds the graph, which is where llama.cpp asserts. Weights are only mapped.
_REHEARSAL = """
import os, resource, sys, llama_cpp as llama
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
quiet = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(quiet, None)
params = llama.llama_model_default_params()
params.n_gpu_layers, params.use_extra_bufts = 0, False
if model := llama.llama_model_load_from_file(os.fsencode(sys.argv[1]), params):
    llama.llama_init_from_model(model, llama.llama_context_default_params())
"""


@llama_cpp.llama_log_callback
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


def take_errors() -> str:
    """The last errors that llama.cpp has logged since the previous call."""
    lines = list(_errors)
    _errors.clear()
    return "; ".join(lines) or "llama.cpp gave no reason"


def free_with(owner: object, free: Callable[..., None], *handles: object) -> None:
    """Free a C object when its owner is collected. Not at exit: a thread may still be using it."""
    weakref.finalize(owner, free, *handles).atexit = False


def rehearse(path: Path, *other_parts: Path) -> None:
    """Load a file in a child process first: llama.cpp meets some bad files with abort().

    A file that passes is not tried again on this machine until it or llama.cpp changes.
    """
    try:
        files = [path, *other_parts, Path(llama_cpp.__file__)]
        cached_on_machine("gguf-checks", [*map(file_identity, files)], lambda _: _rehearse(path))
    except OSError:  # a read-only cache, or a missing file, which llama.cpp will name
        _rehearse(path)


def _rehearse(path: Path) -> None:
    child = subprocess.run(
        [sys.executable, "-c", _REHEARSAL, path],
        env={**os.environ, "GGML_NO_BACKTRACE": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode < 0:
        cause = " ".join(child.stderr.splitlines()[-2:]) or f"signal {-child.returncode}"
        raise LoadError(f"llama.cpp crashes on {path}: {cause}")


class LlamaModel:
    """The weights, vocabulary and metadata of one file."""

    def __init__(
        self,
        path: Path,
        device: Device,
        vocabulary_only: bool = False,
        overrides: Mapping[str, int] | None = None,
    ) -> None:
        """`overrides` replace integers of the file's metadata."""
        llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = vocabulary_only
        params.n_gpu_layers = -1 if device == "cuda" else 0
        if device == "cpu":
            # A CUDA build would otherwise take memory on a GPU that the plan gave to others.
            self._no_devices = (ctypes.c_void_p * 1)()
            params.devices = ctypes.addressof(self._no_devices)
        if overrides:
            # An entry with an empty key ends the list.
            self._overrides = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
            for entry, (key, value) in zip(self._overrides, overrides.items(), strict=False):
                entry.tag, entry.key = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode()
                entry.value.val_i64 = value
            params.kv_overrides = self._overrides
        _errors.clear()
        self.path = path
        self.handle: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise LoadError(f"llama.cpp cannot load {path}: {take_errors()}")
        free_with(self, llama_cpp.llama_model_free, self.handle)
        self.vocab: Any = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(self.vocab)
        self.metadata = {
            self._read(llama_cpp.llama_model_meta_key_by_index, index): self._read(
                llama_cpp.llama_model_meta_val_str_by_index, index
            )
            for index in range(llama_cpp.llama_model_meta_count(self.handle))
        }

    def _read(self, getter: Callable[..., int], index: int) -> str:
        buffer = ctypes.create_string_buffer(getter(self.handle, index, None, 0) + 1)
        getter(self.handle, index, buffer, len(buffer))
        return buffer.value.decode(errors="replace")


def require_gpu() -> None:
    llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p())
    if not llama_cpp.llama_supports_gpu_offload():
        raise LoadError(
            "this llama-cpp-python was built without GPU support, or finds no GPU. Set "
            "`device: cpu`, or rebuild it: CMAKE_ARGS=-DGGML_CUDA=on pip install --force-reinstall "
            f"--no-deps --no-cache-dir llama-cpp-python=={llama_cpp.__version__}"
        )
