from dataclasses import replace

import pytest
import torch
from deployments.executors.trial import mismatch

from deployments.backends.hf import generate
from deployments.protocol.specs import ChatSpec
from tests.deployments.kernels.cpu.test_kernels import needs_kernels
from tests.support.models import SMOL, cpu_share


@pytest.mark.parametrize(
    ("wrong_rows", "factor", "exact", "passes"),
    [
        (1, 1.01, True, False),
        (1, 1.5, False, True),
        (4, 1.5, False, False),
        (1, torch.nan, False, False),
        (1, torch.inf, False, False),
    ],
)
def test_only_an_inexact_model_may_have_an_odd_row(wrong_rows, factor, exact, passes):
    expected = torch.ones(8, 16)
    found = expected.clone()
    found[:wrong_rows] *= factor
    assert (mismatch(found, expected, exact) is None) == passes


@needs_kernels
def test_smollm2_in_bfloat16_batches_on_the_fused_layers():
    """One row of its trial differs by half between torch's bfloat16 and float32."""
    loaded = generate.load(ChatSpec(source=SMOL), replace(cpu_share(), dtype="bfloat16"))
    loaded.engine.close()
    info = loaded.info
    assert (info.batches, info.kernels, info.kernels_reason) == (True, "cpu", None)
