"""Encoders, and decoders that embed or rerank, equal plain transformers in float32."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from deployments.backends.hf.described import load_pooled
from deployments.executors.pooled import LabelHead
from deployments.protocol.specs import EmbeddingSpec
from deployments.scoring.inputs import Encoded
from tests.support.families import ENCODERS, tiny
from tests.support.kernels import needs_kernels
from tests.support.models import cpu_share
from tests.support.runner_suite import random_tokens

pytestmark = needs_kernels

LENGTHS = 1, 2, 13, 35, 300, 97
TEXTS = [
    Encoded(random_tokens(length, length)) for length in LENGTHS
]  # some have RoBERTa's padding


def load(folder, build, head, auto_class, quantization=None, **share):
    spec = EmbeddingSpec(source=str(folder), quantization=quantization)
    built, execution = load_pooled(build, head, auto_class, folder, spec, cpu_share(**share))
    assert execution.layers == "c", execution.reasons
    return built


def with_labels(checkpoint, pooled):
    return pooled, LabelHead.of(checkpoint.description.classifier, checkpoint)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in (*ENCODERS, "qwen3", "qwen3-moe", "gemma2", "lfm2", "qwen3.5")),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_states_alone_and_in_a_batch(tmp_path, name, settings):
    (model := tiny(name, AutoModel, **settings)).save_pretrained(tmp_path)
    pooled = load(tmp_path, lambda _, model: model, "none", AutoModel)
    together = pooled.states(TEXTS).split(LENGTHS)
    for text, found in zip(TEXTS, together, strict=True):
        expected = model(torch.tensor([text.ids]), use_cache=False).last_hidden_state[0]
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        assert pooled.states([text]).equal(found)
    assert pooled.states(TEXTS, "first").equal(torch.stack([each[0] for each in together]))
    assert pooled.states(TEXTS, "last").equal(torch.stack([each[-1] for each in together]))


@pytest.mark.parametrize("name", [*ENCODERS, "qwen3", "gpt2"])
def test_a_classifiers_logits(tmp_path, name):
    model = tiny(name, AutoModelForSequenceClassification, num_labels=3)
    model.save_pretrained(tmp_path)
    pooled, head = load(tmp_path, with_labels, "classifier", AutoModelForSequenceClassification)
    pad_id, has_segments = model.config.pad_token_id, name in ("bert", "roberta")
    texts = [Encoded([*text.ids, pad_id], 5 if has_segments else None) for text in TEXTS]
    for text, found in zip(texts, head.logits(pooled, texts, pad_id), strict=True):
        inputs = {"input_ids": torch.tensor([text.ids])}
        if has_segments:
            inputs["token_type_ids"] = torch.tensor(np.arange(len(text.ids))[None] >= 5).long()
        torch.testing.assert_close(found, model(**inputs).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "quantization"), [("bfloat16", None), ("float32", "int8")])
def test_a_narrow_classifier_gives_float32_logits_that_are_close(tmp_path, dtype, quantization):
    (model := tiny("bert", AutoModelForSequenceClassification)).save_pretrained(tmp_path)
    auto_class = AutoModelForSequenceClassification
    pooled, head = load(tmp_path, with_labels, "classifier", auto_class, quantization, dtype=dtype)
    expected = model(torch.tensor([TEXTS[3].ids])).logits
    torch.testing.assert_close(head.logits(pooled, TEXTS[3:4], None), expected, atol=0.05, rtol=0)
