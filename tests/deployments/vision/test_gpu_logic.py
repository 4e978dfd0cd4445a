"""What a GPU would run for images, as far as a CPU can show it."""

import pytest
import torch

from deployments.executors import described
from deployments.sizing.vision import PIECE_PATCHES
from deployments.vision import loading
from deployments.vision.operations import TorchOperations
from tests.support.models import cpu_share
from tests.support.stand_in_attention import use_stand_ins
from tests.support.vision import assert_equal, greedy, message, picture, plain_inputs, plain_reply

MESSAGES = [message("user", picture(70, 41), "and", picture(30, 90, 1))]


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
async def test_the_runner_with_graphs_keeps_positions_and_masks(saved, serving, monkeypatch, name):
    triton_runner = pytest.importorskip("deployments.executors.triton_runner")

    def with_graphs(forward, vocab_size, share, _name, execution, _model):
        runner = triton_runner.TritonRunner(forward, vocab_size, share.kv_tokens, "cpu", 4, 1024)
        runner.capture(16)
        return runner, execution

    use_stand_ins(monkeypatch)
    monkeypatch.setattr(described, "serving_runner", with_graphs)
    folder, whole, processor = saved(name)
    inputs = plain_inputs(processor, MESSAGES)
    with serving(folder, cpu_share(max_context=1024, kernels="plain")) as model:
        assert_equal(await model.complete(greedy(MESSAGES)), inputs, plain_reply(whole, inputs))


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "qwen3-vl"])
def test_a_tower_stays_on_its_device_and_reads_nothing_back(saved, serving, monkeypatch, name):
    monkeypatch.setitem(PIECE_PATCHES, "meta", PIECE_PATCHES["cuda"])
    monkeypatch.setattr(loading, "TorchOperations", lambda dtype, _: TorchOperations(dtype, "meta"))
    with serving(saved(name)[0], cpu_share(kernels="plain", dtype="bfloat16")) as model:
        (image, _) = model._prepare(greedy(MESSAGES))[0].input.embedded
        encoding = image.encode()
        with pytest.raises(StopIteration) as done:
            while True:
                next(encoding)
    vectors = done.value.value
    assert (vectors.is_meta, vectors.dtype, vectors.shape[1]) == (
        True,
        torch.bfloat16,
        image.tokens,
    )
