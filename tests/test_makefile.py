"""How `make` installs llama.cpp on a GPU machine, with stand-ins for pip, Python and nvcc."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.nvidia_smi import T4, install_nvidia_smi

PIP = """
echo "$CMAKE_ARGS | $*" >> pip.log
case "$CMAKE_ARGS" in *GGML_CUDA=on*) exit $BUILD_STATUS;; esac
"""


@pytest.mark.parametrize(
    ("build_status", "import_status", "builds", "message"),
    [
        (0, 0, ["cuda", "cpu"], "Compiling llama.cpp for CUDA"),
        (1, 0, ["cuda", "cpu"], "cannot build llama.cpp, so it is built for the CPU"),
        (0, 1, ["cuda", "cpu", "cpu"], "does not load, so it is built for the CPU"),
    ],
)
def test_a_toolkit_that_does_not_suit_leaves_a_cpu_build(
    tmp_path, monkeypatch, build_status, import_status, builds, message
):
    install_nvidia_smi(tmp_path, monkeypatch, [T4])
    (tmp_path / ".venv/bin").mkdir(parents=True)
    programs = {"nvcc": "", ".venv/bin/pip": PIP, ".venv/bin/python": f"exit {import_status}"}
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    environment = {"PATH": os.environ["PATH"], "BUILD_STATUS": str(build_status)}
    output = subprocess.check_output(
        ["make", "--silent", ".venv/installed"], cwd=tmp_path, env=environment, text=True
    )
    calls = (tmp_path / "pip.log").read_text().splitlines()
    assert ["cuda" if "GGML_CUDA=on" in call else "cpu" for call in calls] == builds
    assert "--verbose" in calls[0]
    assert message in output
