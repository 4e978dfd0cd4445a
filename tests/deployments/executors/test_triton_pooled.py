"""Rerankers, embedders and classifiers as a GPU loads them, with a stand-in for attention."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from deployments.backends.hf import described
from deployments.executors.pooled import LabelHead
from deployments.protocol.specs import EmbeddingSpec
from deployments.scoring.inputs import Encoded
from deployments.sizing.model_shape import read_shape
from tests.support.families import tiny
from tests.support.models import cpu_share
from tests.support.runner_suite import random_tokens
from tests.support.stand_in_attention import use_stand_ins
from tests.support.tiny_gpt import ON_TRITON, paths

pytest.importorskip("triton")
from deployments.executors import fusion
from deployments.executors.attention import triton as triton_attention
from deployments.executors.torch_layers import TorchMlp

TEXTS = [Encoded(random_tokens(length, length)) for length in (1, 70, 13)]


@pytest.fixture
def load(monkeypatch, tmp_path):
    use_stand_ins(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(described, "planned_execution", lambda s, _: (ON_TRITON, read_shape(s)))

    def load(model, build=lambda _, pooled: pooled, head="none"):
        model.save_pretrained(tmp_path)
        spec = EmbeddingSpec(source=str(tmp_path))
        return described.load_pooled(build, head, type(model), tmp_path, spec, cpu_share())

    return load


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert", "qwen3"])
def test_a_classifiers_logits(load, name):
    def with_labels(checkpoint, pooled):
        return pooled, LabelHead.of(checkpoint.description.classifier, checkpoint)

    model = tiny(name, AutoModelForSequenceClassification, num_labels=3)
    (pooled, head), execution = load(model, with_labels, "classifier")
    assert paths(execution) == ("triton", None)
    texts = [Encoded(text.ids, 1 if name == "bert" else None) for text in TEXTS]
    for text, found in zip(
        texts, head.logits(pooled, texts, model.config.pad_token_id), strict=True
    ):
        ids = torch.tensor([text.ids])
        segments = {"token_type_ids": (torch.arange(ids.numel())[None] > 0).long()}
        expected = model(ids, **segments if name == "bert" else {}).logits[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_wrong_attention_leaves_the_model_to_transformers(load, monkeypatch):
    monkeypatch.setattr(triton_attention, "paged_attention", lambda q, k, v, out, *_, **__: 1 / 0)
    pooled, execution = load(tiny("bert", AutoModel))
    assert (pooled, execution.layers, paths(execution)[0]) == (None, "transformers", "plain")
    assert "failed their check: division by zero" in paths(execution)[1]


def test_a_wrong_fused_kernel_is_all_that_is_lost(load, monkeypatch):
    wrong = TorchMlp, lambda gate_up, _: 50 * gate_up.chunk(2, dim=1)[0]
    monkeypatch.setitem(fusion.KERNELS, "activation", wrong)
    pooled, execution = load(model := tiny("modernbert", AutoModel))
    kernels, reason = paths(execution)
    assert (kernels, reason.partition(" by ")[0]) == (
        "triton",
        "no fused activation: its states were off",
    )
    expected = model(torch.tensor([TEXTS[1].ids])).last_hidden_state[0]
    torch.testing.assert_close(pooled.states(TEXTS[1:2]), expected, atol=2e-4, rtol=0)
