"""Classifiers of each architecture give the probabilities of transformers' pipeline."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

from deployments.backends.loading import load_model
from deployments.errors import InvalidRequest
from deployments.protocol.messages import ClassifyRequest
from deployments.protocol.specs import ClassifierSpec
from deployments.scoring.label_format import LabelFormat
from deployments.sizing.shares import standalone_share
from tests.support import tiny_rerankers
from tests.support.models import MINILM, TINY, hub_tokenizer
from tests.support.tiny_rerankers import PAIRS

INPUTS = [*PAIRS[2:5], "Paris", "tea </s> [SEP] tea<|endoftext|>", PAIRS[3][1]]
BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.2}
BART |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


def save(folder, model_type, tokenizer, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | {"vocab_size": len(tokenizer)} | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def check(folder, **settings):
    """Returns the model's info."""
    spec = ClassifierSpec(source=str(folder), **settings)
    classifier = load_model(spec, [standalone_share(spec, "cpu")]).model
    found = await classifier.classify(ClassifyRequest(INPUTS))
    classifier.close()
    reference = pipeline("text-classification", str(folder), top_k=None, device="cpu")
    for given, scored in zip(INPUTS, found, strict=True):
        text = given if isinstance(given, str) else {"text": given[0], "text_pair": given[1]}
        expected = {each["label"]: each["score"] for each in reference([text])[0]}
        assert dict(scored.ranked()) == pytest.approx(expected, abs=5e-5)
    return classifier.info


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"id2label": {n: f"intent {n}" for n in range(12)}}, "softmax"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "sigmoid"),
        ({"num_labels": 1}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "none"),
    ],
)
async def test_the_config_chooses_the_activation(tmp_path, settings, activation):
    info = await check(save(tmp_path, "bert", hub_tokenizer(MINILM), **settings))
    assert (info.activation, info.execution["layers"]) == (activation, "c")


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("has_padding", [True, False])
async def test_a_decoder_reads_its_last_token(tmp_path, qwen3, kernels, has_padding):
    tokenizer = hub_tokenizer(str(qwen3))
    pad_id = tokenizer.convert_tokens_to_ids("<|endoftext|>") if has_padding else None
    await check(save(tmp_path, "qwen3", tokenizer, pad_token_id=pad_id), kernels=kernels)


async def test_bart_takes_texts_and_pairs_in_one_batch(tmp_path, xlm_roberta):
    info = await check(save(tmp_path, "bart", hub_tokenizer(str(xlm_roberta)), **BART))
    assert (info.execution["layers"], info.batches) == ("transformers", None)


async def test_a_model_that_padding_alters_runs_one_text_at_a_time(tmp_path):
    assert (await check(save(tmp_path, "fnet", hub_tokenizer(MINILM)))).batches is False


@pytest.mark.slow
async def test_onnx(tmp_path):
    await check(save(tmp_path, "bert", hub_tokenizer(MINILM), num_labels=3), backend="onnx")


@pytest.mark.parametrize("side", ["left", "right"])
def test_inputs_are_cut_as_the_tokenizer_cuts_them(monkeypatch, side):
    tokenizer, rng = hub_tokenizer(MINILM), np.random.default_rng(0)
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    words = tiny_rerankers.SYSTEM.split()
    for limit in (8, 15, 16):
        layout = LabelFormat(tokenizer, limit, len(tokenizer))
        for _ in range(40):
            pair = tuple(" ".join(rng.choice(words, rng.integers(1, 14))) for _ in range(2))
            rows = layout.encode(ClassifyRequest([pair, pair[0]], truncate="auto"))
            for row, texts in zip(rows, (pair, pair[:1]), strict=True):
                expected = tokenizer(*texts, truncation=True, max_length=limit)
                assert row.ids == expected["input_ids"]
                assert row.second_segment == expected["token_type_ids"].count(0)
                assert row.truncated == (len(tokenizer(*texts)["input_ids"]) > limit)
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        layout.encode(ClassifyRequest([[101, len(tokenizer)]]))
