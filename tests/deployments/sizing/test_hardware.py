"""Reading the GPUs, from a stand-in for NVML."""

import pytest
from pynvml import NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_SUPPORTED

from deployments.sizing import hardware
from deployments.sizing.hardware import Gpu
from tests.support.nvml import A100, H100, T4, install_driver

MIB = 1 << 20


@pytest.mark.parametrize(
    ("visible", "mib"),
    [
        (None, [15360, 81559]),
        ("1,0", [81559, 15360]),
        ("GPU-1a", [81559]),
        ("GPU-", []),
        ("", []),
        ("-1", []),
        ("0,7,1", [15360]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, visible, mib):
    driver = install_driver(monkeypatch, [T4, H100], visible=visible)
    assert hardware.gpu_memory_bytes() == [each * MIB for each in mib]
    t4, h100 = hardware.gpus(visible_only=False)
    assert t4 == Gpu(15360 * MIB, (7, 5), 580, "Tesla T4")
    assert (t4.has_bfloat16, h100.has_bfloat16) == (False, True)
    assert driver.sessions == 0


@pytest.mark.parametrize(("visible", "mib"), [(None, 40192), ("0", 40192), ("MIG-2", 9728)])
def test_a_mig_instance_has_its_own_size(monkeypatch, visible, mib):
    hidden = A100 | {"memory_error": NVML_ERROR_NO_PERMISSION}
    install_driver(monkeypatch, [hidden], visible, mig={0: 40192, 2: 9728})
    assert hardware.gpus() == [Gpu(mib * MIB, (8, 0), 580, f"{A100['name']} (MIG)")]


def test_a_gpu_is_shown_with_whatever_its_driver_reports(monkeypatch):
    old = T4 | {"capability": None, "driver": "470.82.01"}
    unified = T4 | {"memory_error": NVML_ERROR_NOT_SUPPORTED}
    install_driver(monkeypatch, [old, unified, T4 | {"memory_error": NVML_ERROR_NO_PERMISSION}])
    assert hardware.gpus()[0] == Gpu(15360 * MIB, None, 470, "Tesla T4")
    assert hardware.gpu_memory_bytes()[1:] == [hardware.ram_bytes(), 0]


def test_without_a_working_driver_there_is_no_gpu(monkeypatch):
    install_driver(monkeypatch, [])
    assert (hardware.gpus(), hardware.gpu_bytes_of({1})) == ([], 0)


@pytest.mark.parametrize(
    ("cuda", "capability", "driver", "obstacle"),
    [
        ((13, 0), (7, 5), 580, None),
        ((13, 0), (8, 6), 550, "Upgrade the driver"),
        ((13, 0), (7, 0), 580, "CUDA 12.6 build"),
        ((12, 6), (7, 0), 550, None),
    ],
)
def test_torch_needs_a_driver_and_a_generation(monkeypatch, cuda, capability, driver, obstacle):
    monkeypatch.setattr(hardware, "torch_cuda_version", lambda: cuda)
    found = hardware.gpu_obstacle(Gpu(1 << 34, capability, driver))
    assert obstacle in found if obstacle else found is None


def test_the_cuda_version_is_torchs_own():
    import torch

    version = hardware.torch_cuda_version()
    assert (version and ".".join(map(str, version))) == torch.version.cuda
