"""Rerankers and embedders with float32 weights: in 16 bits on a GPU, and after a sleep."""

from contextlib import closing

import pytest

from deployments.backends.loading import load_model
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import EmbeddingSpec, RerankerSpec
from deployments.sizing.shares import standalone_share
from deployments.sleep.suspension import suspension_of
from tests.support.tiny_embedders import save_embedder, vectors
from tests.support.tiny_rerankers import PAIRS, save_cross_encoder, save_qwen3


async def margins(scorer):
    return [each.margin for each in await scorer.score(ScoreRequest(PAIRS))]


async def components(embedder):
    return (await vectors(embedder, normalize=True)).ravel().tolist()


@pytest.mark.parametrize(("kernels", "running"), [("auto", "triton"), ("plain", "plain")])
@pytest.mark.parametrize(
    ("save", "kind", "results", "dtype", "tolerance"),
    [
        (save_cross_encoder, RerankerSpec, margins, "float16", 0.01),
        (save_qwen3, RerankerSpec, margins, "bfloat16", 0.1),
        (save_embedder, EmbeddingSpec, components, "float16", 0.002),
    ],
)
async def test_it_gives_what_it_gives_on_the_cpu(
    tmp_path, monkeypatch, save, kind, results, dtype, tolerance, kernels, running
):
    monkeypatch.setattr("deployments.sleep.offload._LEAST_BYTES", 1)  # the model is tiny
    spec = kind(source=str(save(tmp_path)), backend="transformers", kernels=kernels)
    plain, fast = (load_model(spec, [standalone_share(spec, on)]) for on in ("cpu", "cuda"))
    info = fast.model.info
    assert (fast.share.dtype, info.kernels) == (dtype, running), info.kernels_reason
    assert info.kernels_reason is None or kernels == "plain"
    with closing(plain.model), closing(fast.model):
        found = await results(fast.model)
        assert found == pytest.approx(await results(plain.model), abs=tolerance)
        suspension = suspension_of(fast.model, fast.share)
        suspension.sleep()
        suspension.wake()
        assert await results(fast.model) == found
