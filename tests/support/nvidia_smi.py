"""A stand-in for nvidia-smi, which answers its queries and `-L` as the real one does."""

import os
import sys

_DRIVER = {"driver_version": "580.65.06"}
T4 = _DRIVER | {"name": "Tesla T4", "memory.total": "15360", "compute_cap": "7.5"}
A100 = _DRIVER | {"name": "NVIDIA A100-SXM4-80GB", "memory.total": "81920", "compute_cap": "8.0"}
H100 = _DRIVER | {"name": "NVIDIA H100 80GB HBM3", "memory.total": "81559", "compute_cap": "9.0"}

_PROGRAM = """
import sys
if sys.argv[1] == "--query-compute-apps=pid,used_memory":
    sys.exit(print(*(f"{pid}, {mib}" for pid, mib in apps), sep="\\n"))
for index, gpu in enumerate(gpus):
    gpu = gpu | {"index": str(index), "uuid": f"GPU-{index}a2b"}
    if sys.argv[1] == "-L":
        print(f"GPU {index}: {gpu['name']} (UUID: {gpu['uuid']})")
        for number, profile in enumerate(mig if index == 0 else ()):
            print(f"  MIG {profile}     Device  {number}: (UUID: MIG-{number}c3d)")
    elif set(columns := sys.argv[1].split("=")[1].split(",")) <= set(gpu):
        print(", ".join(gpu[column] for column in columns))
    else:
        sys.exit(2)
"""


def install_nvidia_smi(folder, monkeypatch, gpus, visible=None, mig=(), apps=()):
    """`mig` partitions the first GPU. `apps` has the pid and the MiB of each process."""
    program = folder / "nvidia-smi"
    program.write_text(f"#!{sys.executable} -S\ngpus, mig, apps = {gpus, mig, apps}\n{_PROGRAM}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
