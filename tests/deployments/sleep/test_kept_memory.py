import os
import subprocess

import pytest
import torch

from deployments.protocol.budgets import MIB
from deployments.sleep.kept_memory import kept_of_gpu
from deployments.sleep.ledger import GPU, Claim
from tests.support.nvml import A100, install_driver

CLAIM = Claim({GPU: 10_000}, {GPU: 80}, {GPU: 5_000})  # a unit is 7.5 MiB, so 80 are a context


@pytest.mark.parametrize(
    ("own_mib", "child_mib", "torch_mib", "kept"),
    [
        (700, 0, 4, {}),
        (600 + 7537, 0, 0, {GPU: 1000}),
        (600, 7537, 0, {GPU: 1000}),
        (None, 0, 7537, {GPU: 1000}),
        (None, 0, 0, {}),
    ],
)
def test_what_a_sleeper_or_its_children_still_hold_is_counted(
    monkeypatch, own_mib, child_mib, torch_mib, kept
):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: torch_mib * MIB)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        apps = [(os.getpid(), own_mib), (child.pid, child_mib), (os.getppid(), 30_000)]
        install_driver(monkeypatch, [A100], apps=apps)
        assert kept_of_gpu(CLAIM) == kept
