"""A sleeping model holds next to none of the GPU, and wakes with graphs that compute the same."""

import torch

from deployments.engine.interfaces import Chunk
from deployments.sleep.offload import HostOffload
from deployments.torch_runtime.fast_path import try_fast_path
from tests.support.tiny_gpt import VOCAB_SIZE, gpt_share, tiny_gpt


def prefill_and_decode(runner):
    logits = [runner.forward([Chunk(slot, 0, [5, 6, 7 + slot], 1) for slot in (0, 1)]).clone()]
    logits.append(runner.forward([Chunk(slot, 3, [9], 1) for slot in (0, 1)]).clone())
    for slot in (0, 1):
        runner.free(slot)
    return torch.cat(logits).cpu()


def test_sleep_frees_the_weights_and_the_kv_and_a_wake_restores_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("deployments.sleep.offload._LEAST_BYTES", 1)  # the model is tiny
    model = tiny_gpt(layers=2).to("cuda")
    weights_bytes = sum(each.nbytes for each in model.parameters())
    runner, report = try_fast_path(model, VOCAB_SIZE, gpt_share("cuda"), "tiny")
    assert report.kernels == "triton"
    before, weights = prefill_and_decode(runner), HostOffload(runner)
    for _ in range(2):
        awake_bytes = torch.cuda.memory_allocated()
        runner.release()
        weights.offload()
        assert awake_bytes - torch.cuda.memory_allocated() > weights_bytes
        elsewhere = torch.ones(awake_bytes, dtype=torch.uint8, device="cuda")  # moves the weights
        weights.restore()
        runner.restore()
        del elsewhere
        assert torch.equal(prefill_and_decode(runner), before)
