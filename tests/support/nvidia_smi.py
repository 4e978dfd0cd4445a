"""A stand-in for `nvidia-smi -L`, by which the Makefile finds a GPU."""

import os

T4 = "Tesla T4"


def install_nvidia_smi(folder, monkeypatch, gpus):
    program = folder / "nvidia-smi"
    lines = (f"echo 'GPU {index}: {name} (UUID: GPU-{index})'" for index, name in enumerate(gpus))
    program.write_text("\n".join(["#!/bin/sh", *lines]))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
