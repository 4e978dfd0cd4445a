from dataclasses import replace

import pytest

from deployments.backends.onnx.session import (
    CPU,
    CUDA,
    TENSORRT,
    choose_providers,
    open_session,
    ort,
)
from deployments.errors import LoadError
from tests.deployments.backends.onnx.onnx_files import save_signature
from tests.support.models import cpu_share

ON_CPU = cpu_share("onnx")
ON_GPU = replace(ON_CPU, device="cuda", num_gpus=0.5, memory_bytes=1 << 30)


@pytest.fixture
def offering(monkeypatch):
    return lambda *names: monkeypatch.setattr(ort, "get_available_providers", lambda: list(names))


@pytest.mark.parametrize(
    ("names", "share", "expected"),
    [
        ([], ON_CPU, [CPU]),
        ([], ON_GPU, [CUDA]),
        (["CUDA", "cpu"], ON_GPU, [CUDA, CPU]),
        (["TensorRT"], ON_GPU, [TENSORRT, CUDA]),
        ([TENSORRT, CPU], ON_GPU, [TENSORRT, CUDA, CPU]),
    ],
)
def test_providers_follow_the_device_unless_named(offering, names, share, expected):
    offering(TENSORRT, CUDA, CPU)
    assert choose_providers(names, share) == expected


@pytest.mark.parametrize(
    ("names", "share", "available", "message"),
    [
        ([], ON_GPU, [CPU], f"no {CUDA} here, only {CPU}. Install onnxruntime-gpu"),
        (["tensorrt"], ON_GPU, [CUDA, CPU], f"no {TENSORRT} here"),
        (["cdua"], ON_GPU, [CUDA, CPU], "no cdua here"),
        (["cpu"], ON_GPU, [CUDA, CPU], "but the device is cuda"),
        (["cuda"], ON_CPU, [CUDA, CPU], "but the device is cpu"),
    ],
)
def test_a_provider_that_cannot_serve_is_an_error(offering, names, share, available, message):
    offering(*available)
    with pytest.raises(LoadError, match=message):
        choose_providers(names, share)


@pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="CUDA may really start")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_an_error(tmp_path):
    with pytest.raises(LoadError, match=f"{CUDA} is installed but did not start"):
        open_session(save_signature(tmp_path / "model.onnx", ["x"]), [CUDA], ON_GPU)


def test_threads_come_from_the_share(tmp_path):
    path = save_signature(tmp_path / "model.onnx", ["x"])
    session = open_session(path, [CPU], replace(ON_CPU, threads=3))
    assert session.get_session_options().intra_op_num_threads == 3
