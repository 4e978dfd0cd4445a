"""A step that a graph captures must neither read a value on the host nor upload one."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deployments.backends.hf.described import from_modules
from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.executors.eager import TorchExecutor
from tests.deployments.backends.hf.architectures import tiny
from tests.support import families
from tests.support.models import cpu_share

pytest.importorskip("triton")
from deployments.executors.attention import triton as triton_attention
from deployments.executors.triton_runner import TritonRunner

DESCRIBED = ["llama", "qwen3", "phi3", "gemma2", "gemma4", "gpt2"]
ON_MODULES = ["sliding-window", "soft-capped", "shared-kv"]
HOST_TRANSFERS = {"_local_scalar_dense", "is_nonzero", "item", "nonzero", "equal", "lift_fresh"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*DESCRIBED, *ON_MODULES])
def test_a_bucket_step_stays_on_the_device(monkeypatch, name):
    monkeypatch.setattr(triton_attention, "paged_attention", lambda query, *_, **__: query)
    if name in DESCRIBED:
        forward = TorchExecutor(from_modules(families.tiny(name), "lm", cpu_share()))
    else:
        use_shared_attention(model := tiny(name))
        forward = partial(forward_batch, model)
    runner = TritonRunner(forward, 128, 16, "cpu", 2, 16)
    runner.capture(2)
    _, replay = runner._graphs[2]
    with torch.inference_mode(), Operations() as operations:
        replay()
    assert "index_copy_" in operations.names
    assert not operations.names & HOST_TRANSFERS
