"""What this machine has: cores, memory, GPUs and installed packages.

No runtime is imported to find out. That would take seconds and open a CUDA context.
"""

import csv
import ctypes
import gc
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata, util
from pathlib import Path

import psutil

_GPU_COLUMNS = ("index", "uuid", "memory.total", "driver_version", "name", "compute_cap")
_MIG_LINE = re.compile(r"MIG \S*?(\d+)gb\S*\s+Device\s+\d+: \(UUID: (\S+)\)")
_MIG_BYTES_PER_GB = 900 << 20  # a profile's name is rounded up: 1g.18gb has 16 GiB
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
    # A driver older than 510 refuses the last column.
    rows = _query_gpus(_GPU_COLUMNS) or _query_gpus(_GPU_COLUMNS[:-1])
    listing = _nvidia_smi("-L").split("GPU ") if rows else []
    by_id: dict[str, Gpu] = {}
    for row in rows:
        gpu = _parse_gpu(row)
        instances = {
            uuid: replace(gpu, memory_bytes=int(gb) * _MIG_BYTES_PER_GB, name=f"{gpu.name} (MIG)")
            for section in listing
            if row["uuid"] in section
            for gb, uuid in _MIG_LINE.findall(section)
        }
        # Given a GPU that is partitioned, CUDA takes its first instance.
        by_id |= dict.fromkeys((row["index"], row["uuid"]), next(iter(instances.values()), gpu))
        by_id |= instances
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if visible_only else None
    if visible is None:
        return [by_id[row["index"]] for row in rows]
    found = []
    for name in map(str.strip, visible.split(",")):
        is_uuid = name.startswith(("GPU-", "MIG-"))  # which may be abbreviated
        matches = [
            by_id[key] for key in by_id if (key.startswith(name) if is_uuid else key == name)
        ]
        if len(matches) != 1:
            break  # CUDA also ignores the names after an invalid one
        found += matches
    return found


def gpu_memory_bytes(visible_only: bool = True) -> list[int]:
    return [gpu.memory_bytes for gpu in gpus(visible_only)]


def gpu_bytes_of(pids: Collection[int]) -> int:
    """What these processes hold of all GPUs, as far as the driver lists them."""
    table = _nvidia_smi("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(\d+), (\d+)$", table, re.MULTILINE)
    return sum(int(mib) << 20 for pid, mib in rows if int(pid) in pids)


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


def _query_gpus(columns: Sequence[str]) -> list[dict[str, str]]:
    table = _nvidia_smi(f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits")
    rows = csv.reader(table.splitlines(), skipinitialspace=True)
    return [dict(zip(columns, row, strict=False)) for row in rows if len(row) >= 3]


def _parse_gpu(row: Mapping[str, str]) -> Gpu:
    mib, driver = row["memory.total"], _major_minor(row.get("driver_version", ""))
    # A GPU that shares the host's memory reports N/A. Other text is a figure that is withheld.
    memory_bytes = int(mib) << 20 if mib.isdigit() else ram_bytes() if "N/A" in mib else 0
    capability = _major_minor(row.get("compute_cap", ""))
    return Gpu(memory_bytes, capability, driver[0] if driver else None, row.get("name", "GPU"))


def _major_minor(version: str) -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def _nvidia_smi(*arguments: str) -> str:
    """Empty where there is no working driver."""
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""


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


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def c_compiler() -> str | None:
    """The compiler for Fleetserve's CPU kernels. Only gcc's OpenMP is the one that torch uses."""
    return shutil.which("gcc") if sys.platform == "linux" else None


def return_freed_memory() -> None:
    """glibc keeps freed weights in its heap, where they count against the replica for ever."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give the free pages of glibc's heaps back to the system."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
