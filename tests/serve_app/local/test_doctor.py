"""`fleetserve doctor` on machines that stand-ins describe."""

import io
import sysconfig

import pytest
from pynvml import NVML_ERROR_NO_PERMISSION
from rich.console import Console

from deployments.sizing import hardware
from serve_app.local import doctor
from tests.support.nvml import H100, T4, install_driver


@pytest.fixture
def with_gpu(monkeypatch):
    def install(gpu, visible=None):
        install_driver(monkeypatch, [gpu], visible)
        monkeypatch.setattr(hardware, "torch_cuda_version", lambda: (13, 0))

    return install


def finding(subject):
    (found,) = (each for each in doctor.quick_checks() if each.subject == subject)
    return found


@pytest.mark.parametrize(
    ("gpu", "status", "text"),
    [
        (H100, "ok", "79.6 GiB, compute capability 9.0, driver 580"),
        (T4, "ok", "models run in float16"),
        (H100 | {"driver": "550.54.15"}, "failed", "needs 580. Upgrade the driver"),
        (T4 | {"capability": (7, 0)}, "failed", "Install torch's CUDA 12.6 build"),
        (H100 | {"memory_error": NVML_ERROR_NO_PERMISSION}, "warning", "args.cluster"),
    ],
)
def test_each_gpu_is_judged(with_gpu, gpu, status, text):
    with_gpu(gpu)
    found = finding("GPU 0")
    assert found.status == status
    assert text in found.text
    assert (f"GPU 0: {found.text}" in doctor.quick_warnings()) == (status != "ok")


def test_a_t4_gets_no_triton_kernels(with_gpu):
    with_gpu(T4)
    assert "needs compute capability 8.0" in finding("Triton").text


def test_a_hidden_gpu_is_told_from_a_broken_driver(with_gpu, monkeypatch, tmp_path):
    with_gpu(H100, visible="")
    assert "CUDA_VISIBLE_DEVICES" in finding("GPU").text
    install_driver(monkeypatch, [])
    monkeypatch.setattr(doctor, "_NVIDIA_DEVICE", tmp_path)
    assert "Reinstall the NVIDIA driver" in finding("GPU").text


def test_missing_headers_and_a_cpu_build_beside_a_gpu(with_gpu, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    with_gpu(H100)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr("deployments.sizing.backend_descriptor.has_file", lambda *_: False)
    assert "-dev" in finding("Triton").text
    assert "Install a CUDA build of torch" in finding("Backend transformers").text


def test_a_cache_that_cannot_be_written_names_its_variable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert "Set XDG_CACHE_HOME" in finding("Kernel cache").text


@pytest.mark.parametrize(
    ("code", "exit_status", "text"),
    [
        ("pass", 0, "works"),
        ("raise OSError('no [red]libcuda')", 1, "OSError: no [red]libcuda. Mend it"),
        ("import os; os.kill(os.getpid(), 9)", 1, "exit status -9. Mend it"),
    ],
)
def test_a_runtime_that_fails_or_crashes_is_reported(monkeypatch, code, exit_status, text):
    monkeypatch.setattr(doctor, "quick_checks", list)
    found = doctor._probe("Runtime", code, "Mend it", "failed")
    monkeypatch.setattr(doctor, "runtime_checks", lambda: [found])
    output = io.StringIO()
    assert doctor.report(Console(file=output)) == exit_status
    assert f"Runtime: {text}" in output.getvalue()
