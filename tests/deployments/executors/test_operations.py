"""What a step asks of a GPU, recorded on a CPU: how many launches, and no wait."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deployments.backends.hf.described import from_modules
from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.engine.interfaces import Chunk
from deployments.engine.sequence_input import Embedded, SequenceInput
from deployments.executors.eager import TorchExecutor
from tests.deployments.backends.hf.architectures import tiny
from tests.support import families
from tests.support.models import cpu_share

pytest.importorskip("triton")
import triton

from deployments.executors.attention import triton as triton_attention
from deployments.executors.fusion import fuse_layers
from deployments.executors.triton_runner import TritonRunner

DESCRIBED = ["llama", "qwen3", "phi3", "gemma2", "gemma4", "gpt2"]
ON_MODULES = ["sliding-window", "soft-capped", "shared-kv"]
HOST_READS = {"_local_scalar_dense", "is_nonzero", "item", "nonzero", "equal", "tolist", "numpy"}
UPLOAD = "lift_fresh"
NO_LAUNCH = {"empty", "new_empty", "empty_like", "_unsafe_view"}
H100_PROGRAMS = 4 * 132


class Operations(TorchDispatchMode):
    """Lists all that is no view. Triton's kernels are listed in place of being run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name == UPLOAD or not (operation.is_view or name in NO_LAUNCH):
            self.names.append(name)
        elif name in ("to", "contiguous", "reshape", "flatten"):  # a view, or else a copy
            result = operation(*args, **kwargs or {})
            self.names += [name] * (result.data_ptr() != args[0].data_ptr())
        return operation(*args, **kwargs or {})


@pytest.fixture
def recorded(monkeypatch):
    operations, tolist = Operations(), torch.Tensor.tolist

    def launch(kernel, *_, **__):
        operations.names.append(kernel.__name__)

    def recorded(step):
        operations.names = []
        with monkeypatch.context() as patch, torch.inference_mode(), operations:
            patch.setattr(torch.Tensor, "tolist", lambda x: launch(tolist) or tolist(x))
            step()
        return list(operations.names)

    monkeypatch.setattr(triton.JITFunction, "run", launch)
    monkeypatch.setattr(triton_attention, "_wanted_programs", lambda _: H100_PROGRAMS)
    return recorded


def executor_of(name, **overrides):
    share = cpu_share(dtype="bfloat16")
    executor = TorchExecutor(from_modules(families.tiny(name, **overrides), "lm", share), slots=4)
    assert not fuse_layers(executor, lambda: None, share)
    return executor


def runner_of(forward, graph_rows=2, gathers_adapters=False):
    runner = TritonRunner(forward, 128, 128, "cpu", 4, 64)
    runner.gathers_adapters = gathers_adapters
    if graph_rows:
        runner.capture(graph_rows)
    return runner


@pytest.mark.parametrize(
    ("name", "launches"), [("llama", 10), ("qwen3", 10), ("phi3", 10), ("gpt2", 10), ("gemma3", 12)]
)
def test_a_dense_decode_layer_is_at_most_12_launches(recorded, name, launches):
    def count(layers):
        kinds = {"layer_types": ["full_attention"] * layers} if name == "gemma3" else {}
        runner = runner_of(executor_of(name, num_hidden_layers=layers, **kinds))
        return len(recorded(partial(runner.forward, [Chunk(0, 0, [5], 1)])))

    assert count(2) - count(1) == launches


@pytest.mark.parametrize("name", [*DESCRIBED, *ON_MODULES])
def test_a_graph_neither_reads_a_value_on_the_host_nor_uploads_one(recorded, name):
    if name in DESCRIBED:
        runner = runner_of(executor_of(name), gathers_adapters=True)
    else:
        use_shared_attention(model := tiny(name))
        runner = runner_of(partial(forward_batch, model))
    for (_, has_adapters), graph in runner._graphs.items():
        names = recorded(graph.replay)
        assert "attention_kernel" in names
        assert ("shrink_kernel" in names) == has_adapters
        assert not {*names} & {*HOST_READS, UPLOAD}


@pytest.mark.parametrize("gathers_adapters", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_step_of_picks_prompts_adapters_and_images_never_waits(recorded, name, gathers_adapters):
    executor = executor_of(name)
    runner = runner_of(executor, 0, gathers_adapters)
    adapted = SequenceInput(adapter=executor.adapter_of([]))
    image = Embedded([range(2, 10)], b"key", None, attends_both_ways=True)
    seeing = SequenceInput("", [image], {b"key": torch.zeros(1, 8, 64)})
    runner.forward([Chunk(0, 0, [5, 6], 0)])
    step = [
        Chunk(0, 2, [~0], 1, adapted, picks=torch.tensor([7])),
        Chunk(1, 0, [5] * 20, 1, seeing),
        Chunk(2, 0, [5] * 20, 0, adapted),
    ]
    names = recorded(partial(runner.forward, step))
    assert not {*names} & HOST_READS
    assert names.count("attention_kernel") == 2 * names.count("rotate_and_store_kernel") > 0
