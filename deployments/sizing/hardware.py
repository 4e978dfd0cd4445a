"""What this machine has: cores, memory, GPUs and installed packages.

No runtime is imported to find out. That would take seconds and open a CUDA context. GPUs are read
through NVML, which opens none, and is shut down after each reading.
"""

import ctypes
import gc
import os
import re
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path
from typing import Any

import psutil
import pynvml

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU or a MIG instance of one. None is what the driver does not report."""

    memory_bytes: int
    compute_capability: tuple[int, int] | None = None
    driver: int | None = None  # the major version
    name: str = "GPU"

    @property
    def has_bfloat16(self) -> bool:
        return self.compute_capability is None or self.compute_capability >= (8, 0)


def gpus(visible_only: bool = True) -> list[Gpu]:
    """Each NVIDIA GPU, or each that CUDA_VISIBLE_DEVICES names, in its order."""
    by_id: dict[str, Gpu] = {}
    with _nvml_devices() as devices:
        for index, device in devices.items():
            gpu = _describe(device)
            instances = {
                _ask(pynvml.nvmlDeviceGetUUID, each): replace(
                    gpu, memory_bytes=_memory_bytes(each), name=f"{gpu.name} (MIG)"
                )
                for each in _mig_instances(device)
            }
            # Given a GPU that is partitioned, CUDA takes its first instance.
            ids = str(index), _ask(pynvml.nvmlDeviceGetUUID, device)
            by_id |= dict.fromkeys(ids, next(iter(instances.values()), gpu)) | instances
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if visible_only else None
    if visible is None:
        return [by_id[str(index)] for index in devices]
    found = []
    for name in map(str.strip, visible.split(",")):
        is_uuid = name.startswith(("GPU-", "MIG-"))  # which may be abbreviated
        keys = filter(None, by_id)  # a driver may withhold a UUID
        matches = [by_id[key] for key in keys if (key.startswith(name) if is_uuid else key == name)]
        if len(matches) != 1:
            break  # CUDA also ignores the names after an invalid one
        found += matches
    return found


def gpu_memory_bytes(visible_only: bool = True) -> list[int]:
    return [gpu.memory_bytes for gpu in gpus(visible_only)]


def gpu_bytes_of(pids: Collection[int]) -> int:
    """What these processes hold of all GPUs, as far as the driver lists them."""
    with _nvml_devices() as devices:
        return sum(
            process.usedGpuMemory or 0
            for device in devices.values()
            for each in _mig_instances(device) or [device]
            for process in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, each) or ()
            if process.pid in pids
        )


def gpu_obstacle(gpu: Gpu) -> str | None:
    """Why the installed CUDA build of torch cannot use this GPU, and the remedy."""
    if (cuda := torch_cuda_version()) is None:
        return None
    build = f"this torch is built for CUDA {cuda[0]}.{cuda[1]}"
    oldest = (7, 5) if cuda >= (12, 8) else (5, 0)
    if (capability := gpu.compute_capability) and capability < oldest:
        return (
            f"the {gpu.name} has compute capability {capability[0]}.{capability[1]}, and {build}, "
            f"which needs {oldest[0]}.{oldest[1]}. Install torch's CUDA 12.6 build"
        )
    if gpu.driver and gpu.driver < (needed := _OLDEST_DRIVERS.get(cuda[0], 0)):
        return (
            f"the NVIDIA driver is version {gpu.driver}, and {build}, which needs {needed}. "
            "Upgrade the driver, or install a build of torch for an older CUDA"
        )
    return None


def torch_cuda_version() -> tuple[int, int] | None:
    """None for a CPU build."""
    found = util.find_spec("torch")
    if not (found and found.origin):
        return None
    version = runpy.run_path(str(Path(found.origin).with_name("version.py")))["cuda"]
    return _major_minor(version or "")


def triton_obstacle() -> str | None:
    """Why the Triton kernels cannot run on the visible GPUs, and the remedy."""
    # On older GPUs, Triton uses no tensor cores and spills most of a tile out of registers.
    if old := [gpu for gpu in gpus() if (gpu.compute_capability or (8, 0)) < (8, 0)]:
        return f"Triton needs compute capability 8.0, which the {old[0].name} lacks"
    if not util.find_spec("triton"):
        return "Triton is not installed. It comes with torch's CUDA build for Linux"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python's headers. Install them (on Debian and Ubuntu, {package})"
    return None


@contextmanager
def _nvml_devices() -> Iterator[dict[int, Any]]:
    """NVML's handles by index, valid within the block. Empty where there is no working driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield {}
        return
    try:
        indexes = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        yield {i: device for i in indexes if (device := _ask(pynvml.nvmlDeviceGetHandleByIndex, i))}
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None for what the driver does not support, or withholds."""
    with suppress(pynvml.NVMLError):
        return query(*arguments)
    return None


def _describe(device: Any) -> Gpu:
    driver = _major_minor(_ask(pynvml.nvmlSystemGetDriverVersion) or "")
    return Gpu(
        _memory_bytes(device),
        _ask(pynvml.nvmlDeviceGetCudaComputeCapability, device),
        driver[0] if driver else None,
        _ask(pynvml.nvmlDeviceGetName, device) or "GPU",
    )


def _memory_bytes(device: Any) -> int:
    """0 if the driver withholds it."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(device).total
    except pynvml.NVMLError as error:
        is_unified = error.value == pynvml.NVML_ERROR_NOT_SUPPORTED  # it uses the host's memory
        return ram_bytes() if is_unified else 0


def _mig_instances(device: Any) -> list[Any]:
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, device) or 0)
    found = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, device, slot) for slot in slots)
    return list(filter(None, found))


def _major_minor(version: str) -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def ram_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def cpu_count() -> int:
    """The cores that this process may use, within the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota_us, period_us = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota_us // period_us)
    return cores or 1


def has_file(package: str, pattern: str) -> bool:
    found = util.find_spec(package)
    return bool(found and found.origin and any(Path(found.origin).parent.glob(pattern)))


def c_compiler() -> str | None:
    """The compiler for Fleetserve's CPU kernels. Only gcc's OpenMP is the one that torch uses."""
    return shutil.which("gcc") if sys.platform == "linux" else None


def why_kernels_are_slow() -> str | None:
    """Why the C kernels' integer products would trail llama.cpp's on this machine, if so."""
    if c_compiler() is None:
        return "Fleetserve's CPU kernels need Linux and gcc"
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    return None if has_avx2 else "Fleetserve's integer products are tuned for AVX2 and later"


def return_freed_memory() -> None:
    """glibc keeps freed weights in its heap, where they would stay in the replica's RSS."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give the free pages of glibc's heaps back to the system."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
