"""What this machine has: cores, memory, GPUs and installed packages.

No runtime is imported to find out. That would take seconds and open a CUDA context.
"""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

import psutil


def gpu_memory_bytes(visible_only: bool = True) -> list[int]:
    """The memory of each NVIDIA GPU, or of each that CUDA_VISIBLE_DEVICES names."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if visible_only else None
    return [
        # A GPU that shares the host's memory reports none of its own.
        int(mib) << 20 if mib.isdigit() else ram_bytes()
        for index, uuid, mib in (line.split(", ") for line in table.strip().splitlines())
        if visible is None or {index, uuid} & set(visible.split(","))
    ]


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
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
