"""`fleetserve doctor`: whether this machine can serve, and the remedy for each problem.

The quick checks import no runtime, so `fleetserve up` runs them too. The others start runtimes,
each in a process of its own, so that one which crashes or hangs is reported like any other fault.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Literal

from huggingface_hub import constants as hub
from rich.console import Console
from rich.markup import escape

from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import BackendDescriptor, descriptors

_GIB = 1 << 30
_LOW_DISK_BYTES = 2 * _GIB
_PROBE_TIMEOUT_S = 300
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}

_BUILD_CPU_KERNELS = "from deployments.kernels.cpu.build import build_kernels; build_kernels()"
_USE_CUDA = "import torch; x = torch.ones(8, 8, device='cuda'); assert (x @ x).sum().item() == 512"
_USE_TRITON = """
import torch
from deployments.kernels.cuda.int8_linear import int8_linear
x = torch.ones(32, 32, device="cuda", dtype=torch.float16)
assert int8_linear(x, x.to(torch.int8), x[0].float()).eq(32).all(), "a kernel's result is wrong"
"""


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str  # what was found; for a problem, also its remedy
    status: Literal["ok", "warning", "failed"] = "ok"  # with a warning it serves, but less well


def report(console: Console | None = None) -> int:
    """Print every check as it ends. Returns the exit status: 1 if any failed."""
    console = console or Console(highlight=False, soft_wrap=True)
    statuses = set()
    for finding in chain(quick_checks(), runtime_checks()):
        statuses.add(finding.status)
        status = f"[{_STYLES[finding.status]}]{finding.status:8}[/]"
        console.print(f"{status}{escape(finding.subject)}: {escape(finding.text)}")
    return int("failed" in statuses)


def quick_warnings() -> list[str]:
    return [f"{each.subject}: {each.text}" for each in quick_checks() if each.status != "ok"]


def quick_checks() -> Iterator[Finding]:
    yield Finding("Machine", f"{hardware.cpu_count()} cores, {_gib(hardware.ram_bytes())} of RAM")
    gpus = hardware.gpus()
    yield from _check_gpus(gpus)
    yield from _check_builds(has_gpu=bool(gpus))
    if compiler := hardware.c_compiler():
        yield Finding("C compiler", compiler)
    else:
        remedy = "Models on the CPU run on torch's slower kernels. On Linux, install gcc"
        yield Finding("C compiler", f"there is no gcc for Linux. {remedy}", "warning")
    if gpus and hardware.torch_cuda_version():
        if obstacle := hardware.triton_obstacle():
            yield Finding("Triton", f"the GPU's fast path is off: {obstacle}", "warning")
        else:
            yield Finding("Triton", "it has a C compiler and Python's headers")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    yield _check_folder("Model cache", Path(hub.HF_HUB_CACHE), "HF_HOME")
    yield _check_folder("Conversion cache", Path(hub.HF_ASSETS_CACHE), "HF_ASSETS_CACHE")
    yield _check_folder("Kernel cache", cache / "fleetserve", "XDG_CACHE_HOME")


def runtime_checks() -> Iterator[Finding]:
    installed = [each for each in descriptors() if _is_installed(each)]
    for package in dict.fromkeys(each.gpu_library[0] for each in installed):
        yield _probe(f"Importing {package}", f"import {package}", "Reinstall it", "failed")
    if hardware.c_compiler():
        remedy = "Models on the CPU run on torch's slower kernels. Check that gcc has OpenMP"
        yield _probe("CPU kernels", _BUILD_CPU_KERNELS, remedy, "warning")
    if hardware.torch_cuda_version() and any(not hardware.gpu_obstacle(g) for g in hardware.gpus()):
        remedy = "Check that `nvidia-smi` works, and that no other process has the GPU to itself"
        yield (cuda := _probe("CUDA", _USE_CUDA, remedy, "failed"))
        if cuda.status == "ok" and not hardware.triton_obstacle():
            remedy = "The GPU's fast path is off. Install the Triton that this torch requires"
            yield _probe("Triton kernels", _USE_TRITON, remedy, "warning")


def _check_gpus(gpus: list[hardware.Gpu]) -> Iterator[Finding]:
    if not gpus and hardware.gpus(visible_only=False):
        yield Finding("GPU", "CUDA_VISIBLE_DEVICES hides every GPU, so models run on the CPU")
    elif not gpus and (shutil.which("nvidia-smi") or _NVIDIA_DEVICE.exists()):
        remedy = "Reinstall the NVIDIA driver or reboot; give a container `--gpus all`"
        yield Finding(
            "GPU", f"the driver shows none, so models run on the CPU. {remedy}", "warning"
        )
    elif not gpus:
        yield Finding("GPU", "no NVIDIA driver, so models run on the CPU")
    for index, gpu in enumerate(gpus):
        subject, capability = f"GPU {index}", ".".join(map(str, gpu.compute_capability or "?"))
        facts = f"{gpu.name}, {_gib(gpu.memory_bytes)}, compute capability {capability}"
        if obstacle := hardware.gpu_obstacle(gpu):
            yield Finding(subject, obstacle, "failed")
        elif not gpu.memory_bytes:
            remedy = "Describe the node in `args.cluster`"
            yield Finding(subject, f"the driver does not report its memory. {remedy}", "warning")
        else:
            note = "" if gpu.has_bfloat16 else ". It has no bfloat16, so models run in float16"
            yield Finding(subject, f"{facts}, driver {gpu.driver}{note}")


def _check_builds(has_gpu: bool) -> Iterator[Finding]:
    for backend in descriptors():
        subject, devices = f"Backend {backend.name}", backend.installed_devices()
        if not _is_installed(backend):
            remedy = (
                f"The `{backend.extra}` extra has it" if backend.extra else "Reinstall Fleetserve"
            )
            yield Finding(subject, f"not installed. {remedy}", "ok" if backend.extra else "failed")
        elif has_gpu and "cuda" not in devices:
            remedy = f"Install a CUDA build of {backend.gpu_library[0]}; docs/gpu.md shows how"
            yield Finding(subject, f"built for the CPU only. {remedy}", "warning")
        else:
            yield Finding(subject, f"built for {' and '.join(sorted(devices))}")


def _is_installed(backend: BackendDescriptor) -> bool:
    return bool(backend.installed_devices() and find_spec(backend.gpu_library[0]))


def _check_folder(subject: str, folder: Path, variable: str) -> Finding:
    """Creates nothing that stays."""
    try:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=existing).close()
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        text = f"{folder} cannot be written ({error.strerror}). Set {variable} to another folder"
        return Finding(subject, text, "warning")
    text = f"{folder}, {_gib(free_bytes)} free"
    if free_bytes < _LOW_DISK_BYTES:
        return Finding(subject, f"{text}. Make room, or set {variable} to another disk", "warning")
    return Finding(subject, text)


def _probe(subject: str, code: str, remedy: str, status: Literal["warning", "failed"]) -> Finding:
    command = [sys.executable, "-c", code]
    try:
        ended = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return Finding(subject, f"no answer in {_PROBE_TIMEOUT_S} s. {remedy}", status)
    if not ended.returncode:
        return Finding(subject, "works")
    cause = ended.stderr.strip().rpartition("\n")[2] or f"exit status {ended.returncode}"
    return Finding(subject, f"{cause.rstrip('.')}. {remedy}", status)


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / _GIB:.1f} GiB"
