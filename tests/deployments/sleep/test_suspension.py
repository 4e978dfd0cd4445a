"""Real models give back their weights, and compute the same afterwards."""

import gc
from types import SimpleNamespace

import psutil
import pytest
import torch

from deployments.backends.loading import load_model
from deployments.protocol.messages import GenerateRequest, ScoreRequest
from deployments.protocol.specs import ActionSpec, ChatSpec, RerankerSpec
from deployments.sizing.shares import standalone_share
from deployments.sleep.offload import FileOffload, HostOffload
from deployments.sleep.suspension import suspension_of
from deployments.text.model import TextModel
from tests.support.models import MINILM, SMOL, tiny_model


def resident_bytes():
    return psutil.Process().memory_info().rss


def mapped_bytes():
    return sum(m.rss for m in psutil.Process().memory_maps() if "/fleetserve/sleep/" in m.path)


@pytest.mark.parametrize("is_mapped", [True, False])
async def test_a_chat_model_gives_back_its_weights_and_replies_as_before(is_mapped, monkeypatch):
    monkeypatch.setattr("deployments.sleep.offload.maps_huge_pages", lambda folder: is_mapped)
    spec = ChatSpec(source=SMOL, max_context=256)
    loaded = load_model(spec, [standalone_share(spec, "cpu")])
    model = TextModel(loaded.model, spec, loaded.share)
    request = GenerateRequest("The sea is", {"temperature": 0}, max_tokens=6, logprobs=2)
    before = await model.complete(request)
    gc.collect()
    earlier_bytes = mapped_bytes()
    suspension = suspension_of(loaded.model, loaded.share)
    for _ in range(2):
        awake_bytes = resident_bytes()
        suspension.sleep()
        assert awake_bytes - resident_bytes() > 1.9 * loaded.model.info.parameters
        suspension.wake()
        after = await model.complete(request)
        assert (after.logprobs, after.cached_tokens) == (before.logprobs, 0)
        assert (mapped_bytes() - earlier_bytes > loaded.model.info.parameters) == is_mapped
    model.engine.close()


async def test_a_reranker_scores_as_before():
    spec = RerankerSpec(source=MINILM, backend="transformers")
    loaded = load_model(spec, [standalone_share(spec, "cpu")])
    request = ScoreRequest([("Capital of France?", "Paris is the capital.")])
    before = await loaded.model.score(request)
    suspension = suspension_of(loaded.model, loaded.share)
    suspension.sleep()
    suspension.wake()
    assert await loaded.model.score(request) == before
    loaded.model.close()


def test_llama_cpp_is_reloaded():
    share = standalone_share(ActionSpec(source="builtin:sumobot", backend="llama_cpp"), "cpu")
    assert suspension_of(object(), share) is None


@pytest.mark.parametrize("offload", [FileOffload, lambda held: HostOffload(held, "cpu")])
def test_tensors_that_change_or_appear_between_sleeps_come_back_right(offload):
    """The GPU's way runs here on CPU storages."""
    model = tiny_model("llama", vocab_size=1024)
    held = {"view": model.lm_head.weight.data[3:], "state": torch.rand(99_999)}
    weights = offload(lambda: [*model.parameters(), *held.values()])
    for _ in range(3):
        held["state"] += 1
        held["new"] = torch.rand(50_000)
        expected = [each.clone() for each in (*model.parameters(), held["state"], held["new"])]
        weights.offload()
        state = held["state"]
        assert not state.untyped_storage().nbytes() or not state[2048:-2048].any()
        weights.restore()
        found = (*model.parameters(), held["state"], held["new"])
        assert all(map(torch.equal, found, expected))
        assert torch.equal(held["view"], model.lm_head.weight[3:])


def test_pinned_memory_is_unpinned_when_it_is_replaced_or_dropped(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}),
        cudaHostUnregister=pinned.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda result: None)
    weights = HostOffload(tuple)
    for size_bytes in 100, 200:
        weights._reserve(size_bytes)
        assert list(pinned.values()) == [size_bytes]
    del weights
    assert not pinned
