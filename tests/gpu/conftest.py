"""These tests need a GPU, and neither Ray nor a download. `make test-gpu` runs them.

With TRITON_INTERPRET=1, the modules that set INTERPRETABLE run on a CPU in Triton's interpreter.
"""

import pytest

from tests.gpu.device import DEVICE


def pytest_runtest_setup(item):
    if DEVICE is None or (DEVICE == "cpu" and not getattr(item.module, "INTERPRETABLE", False)):
        pytest.skip(
            "needs a CUDA build of torch and a GPU of sm_80 or newer: see `fleetserve doctor`"
        )
