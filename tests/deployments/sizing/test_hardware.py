"""Reading the GPUs, from a stand-in for nvidia-smi."""

import pytest

from deployments.sizing import hardware
from deployments.sizing.hardware import Gpu
from tests.support.nvidia_smi import A100, H100, T4, install_nvidia_smi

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
def test_visible_devices_are_read_as_cuda_reads_them(tmp_path, monkeypatch, visible, mib):
    install_nvidia_smi(tmp_path, monkeypatch, [T4, H100], visible=visible)
    assert hardware.gpu_memory_bytes() == [each * MIB for each in mib]
    t4, h100 = hardware.gpus(visible_only=False)
    assert t4 == Gpu(15360 * MIB, (7, 5), 580, "Tesla T4")
    assert (t4.has_bfloat16, h100.has_bfloat16) == (False, True)


@pytest.mark.parametrize(("visible", "real_mib"), [(None, 40192), ("0", 40192), ("MIG-1", 9728)])
def test_a_mig_instance_has_its_own_size(tmp_path, monkeypatch, visible, real_mib):
    hidden = A100 | {"memory.total": "[Insufficient Permissions]"}
    install_nvidia_smi(tmp_path, monkeypatch, [hidden], visible, mig=["3g.40gb", "1g.10gb"])
    (size,) = hardware.gpu_memory_bytes()
    assert 0.85 * real_mib <= size / MIB <= real_mib


def test_a_driver_too_old_to_report_the_generation_still_shows_its_gpus(tmp_path, monkeypatch):
    old = {"name": "Tesla T4", "memory.total": "15109", "driver_version": "470.82.01"}
    install_nvidia_smi(tmp_path, monkeypatch, [old])
    assert hardware.gpus() == [Gpu(15109 * MIB, None, 470, "Tesla T4")]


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
