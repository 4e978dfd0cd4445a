import numpy as np
import pytest
import torch

from deployments.kernels.cpu.attention import Layout
from tests.support.kernels import INSTRUCTION_SETS, kernels_for, needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("size", "repeats", "window", "softcap", "has_sinks"),
    [(5, 1, None, None, True), (64, 3, None, 1.5, False), (80, 7, 70, None, False)],
)
def test_prompts_and_decodes_that_share_cells(
    instructions, dtype, size, repeats, window, softcap, has_sinks
):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 400, 2, size).to(dtype)
    cells = torch.randperm(400).numpy()
    branch = np.concatenate([cells[:150], cells[300:350]])
    sequences = [(130, cells[:140]), (1, cells[:260]), (2, branch), (1, cells[399:])]
    query = 3 * torch.randn(134, 2 * repeats, size)
    sinks = torch.randn(2 * repeats) if has_sinks else torch.full([2 * repeats], -torch.inf)
    options = 0.1, window, softcap, sinks if has_sinks else None
    found = Layout(sequences).attend(kernels_for(instructions), query, keys, values, *options)
    seen = [each[: len(each) - count + 1 + i] for count, each in sequences for i in range(count)]
    for row, table in enumerate(seen):
        k, v = (x[table[-(window or 400) :]].double().transpose(0, 1) for x in (keys, values))
        scores = 0.1 * query[row].double().view(2, repeats, size) @ k.mT
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        weights = torch.cat([scores, sinks.view(2, repeats, 1)], dim=-1).softmax(dim=-1)[..., :-1]
        assert (found[row] - (weights @ v).flatten(0, 1)).abs().max() < 1e-5
