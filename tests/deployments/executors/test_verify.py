from dataclasses import replace

import pytest
import torch

from deployments.backends.hf import generate
from deployments.executors.verify import mismatch, verify
from deployments.protocol.specs import ChatSpec
from tests.support.kernels import needs_kernels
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


def test_the_first_candidate_that_passes_is_taken_and_the_first_fault_is_told():
    def check(candidate):
        return None if 1 / candidate == 1 else "it is not one"

    assert verify([1, 0], check) == (1, None)
    assert verify([0, 2, 1], check) == (1, "division by zero")
    assert verify([2], check) == (None, "it is not one")


@needs_kernels
def test_smollm2_in_bfloat16_batches_on_the_c_executor():
    loaded = generate.load(ChatSpec(source=SMOL), replace(cpu_share(), dtype="bfloat16"))
    loaded.engine.close()
    info = loaded.info
    assert (info.batches, info.kernels, info.kernels_reason) == (True, "cpu", None)
