"""Margins from the torch backend, against plain transformers."""

import asyncio
import shutil
from dataclasses import replace
from typing import get_args

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2TextEncoder

from deployments.backends.hf import score as torch_scorer
from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import EncoderChunkSize, RerankerSpec
from tests.support import tiny_rerankers as tiny
from tests.support.models import MINILM, cpu_share, fetch
from tests.support.tiny_rerankers import BERLIN, BERLIN_MARGINS, PAIRS


@pytest.fixture
def load():
    scorers = []

    def load(source, share=None, **settings):
        spec = RerankerSpec(source=str(source), **settings)
        scorers.append(torch_scorer.load(spec, share or cpu_share()))
        return scorers[-1]

    yield load
    for scorer in scorers:
        scorer.close()


@pytest.fixture
def one_batch(monkeypatch):
    """Puts all of a request's pairs in one batch, however much padding that takes."""
    roomy = replace(torch_scorer.BATCH_LIMITS["cpu"], tokens=10**5, padding_tokens=10**5)
    monkeypatch.setitem(torch_scorer.BATCH_LIMITS, "cpu", roomy)


async def margins(scorer, pairs=PAIRS, **options):
    return [score.margin for score in await scorer.score(ScoreRequest(pairs, **options))]


def close_to(expected):
    return pytest.approx(expected, abs=1e-4)


async def test_minilm_gives_the_reference_margins(load):
    scorer = load(MINILM)
    found = await margins(scorer, [(BERLIN, document) for document in BERLIN_MARGINS])
    assert found == pytest.approx(list(BERLIN_MARGINS.values()), abs=1e-3)
    assert scorer.info.encoder_chunk_size is None
    assert scorer.info == {
        "kernels": "cpu",
        "execution": {"layers": "c", "products": "c", "attention": "c", "dtype": "float32"},
        "family": "cross_encoder",
        "query_max_length": 512,
        "document_max_length": 512,
        "supported_encoder_chunk_sizes": [],
        "max_model_len": 512,
        "batch_size": 32,
        "dtype": "float32",
        "gpu_memory_utilization": 0,
        "tensor_parallel_size": 1,
    }


async def test_minilm_equals_transformers_for_concurrent_callers_and_cut_pairs(load):
    pairs = [*PAIRS, (BERLIN, "Berlin has many people. " * 400)]
    scorer = load(MINILM)
    found = await asyncio.gather(*(margins(scorer, pairs[start:]) for start in (0, 3)))
    expected = tiny.direct_cross_encoder(fetch(MINILM), pairs, truncation=True)
    assert found == [close_to(expected), close_to(expected[3:])]


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.05), ("int4", 0.3)])
async def test_quantised_minilm_stays_near_the_reference(load, quantization, tolerance):
    pairs = [(BERLIN, document) for document in BERLIN_MARGINS]
    found = await margins(load(MINILM, quantization=quantization), pairs)
    assert found == pytest.approx(list(BERLIN_MARGINS.values()), abs=tolerance)
    assert found != close_to(list(BERLIN_MARGINS.values()))


@pytest.mark.parametrize("family", ["qwen3", "kalm"])
async def test_int8_margins_are_near_the_floats_alone_and_batched(load, one_batch, request, family):
    folder = request.getfixturevalue(family)
    scorer = load(folder, quantization="int8")
    together, floats = await margins(scorer), await margins(load(folder))
    assert together == pytest.approx(floats, abs=0.1)
    assert together != close_to(floats)
    assert await margins(scorer, PAIRS[2:3]) == pytest.approx(together[2:3], abs=0.01)


@pytest.mark.parametrize(
    ("model_type", "labels"),
    [("xlm-roberta", 1), ("xlm-roberta", 2), ("electra", 1), ("deberta-v2", 1), ("modernbert", 1)],
)
async def test_other_cross_encoders(load, one_batch, tmp_path, model_type, labels):
    tiny.save_cross_encoder(tmp_path, model_type, num_labels=labels)
    assert await margins(load(tmp_path)) == close_to(tiny.direct_cross_encoder(tmp_path, PAIRS))


async def test_roberta_fills_its_positions_and_no_more(load, xlm_roberta):
    [score] = await load(xlm_roberta).score(ScoreRequest([("tea", "tea " * 500)]))
    assert (score.tokens, score.document_truncated) == (128, True)


@pytest.mark.parametrize("instruction", [None, "", "Find the {city}."])
async def test_qwen3_equals_the_direct_computation(load, one_batch, qwen3, instruction):
    meant = tiny.QWEN3_INSTRUCTION if instruction is None else instruction
    expected = tiny.direct_qwen3(qwen3, PAIRS, meant)
    assert await margins(load(qwen3), instruction=instruction) == close_to(expected)
    assert max(expected) - min(expected) > 0.05


async def test_a_qwen3_converted_to_a_classifier_still_gets_the_template(load, tmp_path):
    tiny.save_qwen3(tmp_path, AutoModelForSequenceClassification, num_labels=1)
    prompts = [(tiny.qwen3_prompt(*pair),) for pair in PAIRS]
    assert await margins(load(tmp_path)) == close_to(tiny.direct_cross_encoder(tmp_path, prompts))


async def test_another_causal_model_needs_its_family_named(load, tmp_path):
    tiny.save_qwen3(tmp_path, model_type="qwen2", tie_word_embeddings=True)
    with pytest.raises(LoadError, match="family: qwen3"):
        load(tmp_path)
    expected = tiny.direct_qwen3(tmp_path, PAIRS)
    assert await margins(load(tmp_path, family="qwen3")) == close_to(expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("granite", {"logits_scaling": 4.0}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("phi", {}),
    ],
)
async def test_a_yes_no_models_head_keeps_its_scale_cap_and_bias(
    load, one_batch, tmp_path, model_type, settings
):
    model = AutoModelForCausalLM.from_pretrained(
        tiny.save_qwen3(tmp_path, model_type=model_type, **settings)
    )
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(tmp_path)
    expected = tiny.direct_qwen3(tmp_path, PAIRS)
    assert await margins(load(tmp_path, family="qwen3")) == close_to(expected)


async def test_a_decoder_classifier_is_not_given_its_texts_glued_together(load, tmp_path):
    tiny.save_qwen3(tmp_path, AutoModelForSequenceClassification, "qwen2", num_labels=1)
    with pytest.raises(LoadError, match=r"needs a prompt.*family: qwen3"):
        load(tmp_path)
    prompts = [(tiny.qwen3_prompt(*pair),) for pair in PAIRS]
    expected = tiny.direct_cross_encoder(tmp_path, prompts)
    assert await margins(load(tmp_path, family="qwen3")) == close_to(expected)


@pytest.mark.parametrize("pad_id", [None, 7], ids=["no pad token", "not the tokenizer's"])
@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
async def test_a_decoder_classifier_reads_each_pairs_last_token(
    load, one_batch, tmp_path, model_type, pad_id
):
    tiny.save_qwen3(
        tmp_path, AutoModelForSequenceClassification, model_type, num_labels=1, pad_token_id=pad_id
    )
    scorer = load(tmp_path, family="cross_encoder")
    assert await margins(scorer) == close_to(tiny.direct_cross_encoder(tmp_path, PAIRS))
    with pytest.raises(InvalidRequest, match="both empty"):
        await margins(scorer, [("", "")])


async def test_the_labels_say_which_logit_means_relevant(load, tmp_path):
    def save(*names):
        return tiny.save_cross_encoder(tmp_path, num_labels=2, id2label=dict(enumerate(names)))

    expected = tiny.direct_cross_encoder(save("not_relevant", "relevant"), PAIRS)
    assert await margins(load(tmp_path)) == close_to(expected)
    assert await margins(load(save("Relevant", "Irrelevant"))) == close_to([-x for x in expected])
    with pytest.raises(LoadError, match="NEGATIVE, POSITIVE"):
        load(save("NEGATIVE", "POSITIVE"), family="cross_encoder")


@pytest.mark.parametrize("chunk_size", get_args(EncoderChunkSize))
async def test_kalm_equals_the_direct_computation(load, one_batch, kalm, chunk_size):
    scorer = load(kalm, encoder_chunk_size=chunk_size)
    expected = tiny.direct_kalm(kalm, PAIRS, chunk_size)
    assert await margins(scorer) == close_to(expected)
    assert await margins(scorer, PAIRS[::-1]) == close_to(expected[::-1])  # now from the cache
    assert max(expected[:3]) - min(expected[:3]) > 0.01  # the document matters
    assert scorer.info.encoder_chunk_size == chunk_size


async def test_kalm_with_capped_logits_and_an_empty_instruction(load, tmp_path):
    tiny.save_kalm(tmp_path, final_logit_softcapping=0.5)
    expected = tiny.direct_kalm(tmp_path, PAIRS, 4, instruction="")
    assert await margins(load(tmp_path), instruction="") == close_to(expected)


async def test_kalm_encodes_a_document_once_while_the_cache_holds_it(load, kalm, monkeypatch):
    encoded, forward = [], T5Gemma2TextEncoder.forward

    def counting(self, input_ids, **options):
        encoded.append(len(input_ids))
        return forward(self, input_ids=input_ids, **options)

    monkeypatch.setattr(T5Gemma2TextEncoder, "forward", counting)
    for share, expected in [(cpu_share(), [1]), (cpu_share(kv_bytes=1), [1, 1])]:
        encoded.clear()
        scorer = load(kalm, share)
        await margins(
            scorer, [("Paris", "Paris is the capital."), ("tea", "Paris is the capital.")]
        )
        await margins(scorer, [("France", "Paris is the capital.")])
        assert encoded == expected


def test_a_checkpoint_without_a_trained_head_is_refused(load, tmp_path):
    tiny.save_cross_encoder(tmp_path, auto_class=AutoModel)
    with pytest.raises(LoadError, match=r"lacks 4 weights, such as classifier"):
        load(tmp_path, family="cross_encoder")


def test_what_cannot_work_is_refused_with_the_cause(load, kalm, xlm_roberta, tmp_path):
    with pytest.raises(LoadError, match="float16"):
        load(kalm, replace(cpu_share(), dtype="float16"))
    with pytest.raises(LoadError, match="xlm-roberta model, not kalm"):
        load(xlm_roberta, family="kalm")
    with pytest.raises(LoadError, match="no single token"):
        load(xlm_roberta, family="qwen3")
    with pytest.raises(LoadError, match="3 labels"):
        load(tiny.save_cross_encoder(tmp_path / "nli", num_labels=3))
    bare = shutil.copytree(xlm_roberta, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(LoadError, match="tokenizer"):
        load(bare)
    AutoTokenizer.from_pretrained(xlm_roberta).save_pretrained(bare)
    (bare / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(LoadError, match=r"model\.safetensors in .* is damaged"):
        load(bare)
