"""Vectors from the torch backend, against sentence-transformers."""

import asyncio
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer

from deployments.backends.hf import embed
from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import EmbedRequest
from deployments.protocol.specs import EmbeddingSpec
from tests.support.models import cpu_share
from tests.support.tiny_embedders import (
    ALL_MINILM,
    E5,
    PROMPTS,
    TEXTS,
    WIDTH,
    assert_close,
    dense_layers,
    reference,
    save_embedder,
    vectors,
)
from tests.support.tiny_rerankers import save_qwen3

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
LONG = "Green tea is steamed. " * 200 + "Paris is the capital of France."


@pytest.fixture
def load():
    embedders = []

    def load(source, kernels="auto", **settings):
        share = replace(cpu_share(max_context=512), kernels=kernels)
        embedders.append(embed.load(EmbeddingSpec(source=str(source), **settings), share))
        return embedders[-1]

    yield load
    for embedder in embedders:
        embedder.close()


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    return save_embedder(
        folder, layers=dense_layers(), prompts=PROMPTS, default_prompt_name="query"
    )


def edited(folder, copy, name, change):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / name).write_text(json.dumps(change(json.loads((copy / name).read_text()))))
    return copy


@pytest.mark.parametrize(("source", "limit"), [(ALL_MINILM, 256), (E5, 512)])
@pytest.mark.slow
async def test_real_models_equal_sentence_transformers_for_concurrent_callers(load, source, limit):
    embedder, texts = load(source), [*TEXTS, "", LONG]
    calls = (vectors(embedder, texts[start:], truncate="right") for start in (0, 7))
    whole, part = await asyncio.gather(*calls)
    expected = reference(source).encode(texts, batch_size=1)
    assert_close(whole, expected)
    assert_close(part, expected[7:])
    info = embedder.info
    assert (info.dimensions, info.pooling, info.max_input_length) == (384, "mean", limit)
    assert info.kernels == "cpu"


@pytest.mark.parametrize("pooling", [*POOLINGS, POOLINGS[::-1]], ids=[*POOLINGS, "all"])
async def test_each_pooling_fused_and_padded_with_a_prompt_left_out(load, tmp_path, pooling):
    save_embedder(tmp_path, pooling=pooling, include_prompt=False, prompts=PROMPTS)
    expected = reference(tmp_path)
    for embedder in (load(tmp_path), load(tmp_path, kernels="plain")):
        assert_close(await vectors(embedder), expected.encode(TEXTS))
        assert_close(await vectors(embedder, role="query"), expected.encode_query(TEXTS))


@pytest.mark.parametrize(
    ("model_type", "pooling"),
    [("qwen3", "lasttoken"), ("mpnet", "mean"), ("modernbert", "cls"), ("t5", "mean")],
)
async def test_other_architectures(load, tmp_path, model_type, pooling):
    save_embedder(tmp_path, model_type, pooling, lower_case=True)
    embedder = load(tmp_path)
    assert_close(await vectors(embedder), reference(tmp_path).encode(TEXTS))
    assert embedder.info.max_input_length == 128  # which only the tokenizer's config says


async def test_a_folder_without_modules_gets_the_librarys_defaults(load, tmp_path, prompted):
    shutil.copytree(prompted, tmp_path / "encoder", ignore=shutil.ignore_patterns("modules.json"))
    for folder in (tmp_path / "encoder", save_qwen3(tmp_path / "decoder")):
        assert_close(await vectors(load(folder)), reference(folder).encode(TEXTS))


async def test_dense_layers_and_prompts(load, prompted):
    embedder, expected = load(prompted), reference(prompted)
    assert (embedder.info.dimensions, embedder.info.prompt_names) == (32, ["document", "query"])
    assert_close(await vectors(embedder), expected.encode(TEXTS))
    for option in ({"role": "document"}, {"prompt_name": "document"}):
        assert_close(await vectors(embedder, **option), expected.encode_document(TEXTS))
    with pytest.raises(InvalidRequest, match="its prompts are: document, query"):
        await vectors(embedder, prompt_name="title")
    del expected[-1]
    assert_close(await vectors(embedder, normalize=False), expected.encode(TEXTS))


async def test_e5_gets_the_prompts_of_its_model_card_once(load):
    embedder, expected = load(E5), reference(E5)
    assert_close(await vectors(embedder), expected.encode(TEXTS))
    for role, prompt in [("query", "query: "), ("document", "passage: ")]:
        wanted = expected.encode(TEXTS, prompt=prompt)
        assert_close(await vectors(embedder, role=role), wanted)
        assert_close(await vectors(embedder, [prompt + TEXTS[0]], role=role), wanted[:1])


async def test_a_model_tuned_from_one_that_needs_prompts_asks_for_them(load, tmp_path):
    folder = save_embedder(tmp_path / "e5-small-v2-legal")
    embedder, expected = load(folder), reference(folder)
    assert_close(await vectors(embedder), expected.encode(TEXTS))
    with pytest.raises(InvalidRequest, match="Set `prompts` in its config"):
        await vectors(embedder, role="query")
    assert_close(await vectors(load(folder, prompts={}), role="query"), expected.encode(TEXTS))
    embedder = load(folder, prompts={"passage": "Tea "})
    assert_close(await vectors(embedder, role="document"), expected.encode(TEXTS, prompt="Tea "))
    with pytest.raises(InvalidRequest, match="need a query prompt"):
        await vectors(embedder, role="query")


async def test_the_configs_prompts_go_over_the_files(load, prompted):
    embedder = load(prompted, prompts={"query": "Tea ", "Clustering": "Paris "})
    expected = reference(prompted)
    prompts = {None: "Tea ", "query": "Tea ", "classification": "Tea ", "clustering": "Paris "}
    for role, prompt in (prompts | {"document": PROMPTS["document"]}).items():
        assert_close(await vectors(embedder, role=role), expected.encode(TEXTS, prompt=prompt))


async def test_tokens_are_counted_without_the_model_and_only_as_far_as_needed(load, prompted):
    embedder, request = load(prompted), EmbedRequest(TEXTS, role="document")
    tokens = sum(each.tokens for each in await embedder.embed(request))
    assert await embedder.count_tokens(request, tokens) == tokens
    many = replace(request, inputs=TEXTS * 1000)
    assert tokens < await embedder.count_tokens(many, tokens) < 500 * tokens


async def test_the_older_pooling_flags(load, tmp_path):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    config = {"word_embedding_dimension": WIDTH, **flags}
    (save_embedder(tmp_path) / "1_Pooling/config.json").write_text(json.dumps(config))
    assert_close(await vectors(load(tmp_path)), reference(tmp_path).encode(TEXTS))


async def test_only_a_matryoshka_model_is_shortened(load, prompted, tmp_path):
    embedder = load(prompted)
    full = await vectors(embedder, dimensions=32)
    with pytest.raises(InvalidRequest, match="matryoshka: true"):
        await vectors(embedder, dimensions=8)
    with pytest.raises(InvalidRequest, match="from 1 to the model's 32"):
        await vectors(embedder, dimensions=33)
    short = await vectors(load(prompted, matryoshka=True), dimensions=8)
    assert_close(short, full[:, :8] / np.linalg.norm(full[:, :8], axis=1, keepdims=True))

    edited(
        prompted, tmp_path, "config_sentence_transformers.json", lambda c: c | {"truncate_dim": 8}
    )
    assert_close(await vectors(load(tmp_path)), reference(tmp_path).encode(TEXTS))


async def test_a_long_text_is_refused_or_cut_at_the_end_asked_for(load, prompted):
    embedder, expected = load(prompted), reference(prompted)
    with pytest.raises(InvalidRequest, match="text 1 is over the limit of 128 tokens"):
        await vectors(embedder, ["tea", LONG])
    found = await embedder.embed(EmbedRequest(["tea", LONG], truncate="right"))
    assert [each.truncated for each in found] == [False, True]
    assert found[1].tokens == 128
    assert_close(await vectors(embedder, [LONG], truncate="right"), expected.encode([LONG]))
    # The frame and the prompt stay.
    tail = "Paris is the capital of France."
    fitting = expected.preprocess([tail], prompt=PROMPTS["query"])["input_ids"].shape[1]
    found = await vectors(embedder, [LONG], truncate="left", max_tokens=fitting)
    assert_close(found, expected.encode([tail]))
    with pytest.raises(InvalidRequest, match="no room"):
        await vectors(embedder, truncate="right", max_tokens=3)


def test_max_context_replaces_the_limit_of_the_files(load):
    assert load(ALL_MINILM, max_context=512).info.max_input_length == 512


async def test_token_ids_are_read_as_they_are(load, prompted):
    embedder, ids = load(prompted), AutoTokenizer.from_pretrained(prompted)("What is tea").input_ids
    from_ids, from_text = await vectors(embedder, [ids, "tea"])
    assert_close(from_ids, from_text)
    for wrong, cause in [([10**6], "vocabulary"), ([], "no tokens"), ([5] * 129, "over the limit")]:
        with pytest.raises(InvalidRequest, match=cause):
            await vectors(embedder, [wrong])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "modules.json",
            lambda m: [*m, {"type": "own.Layer", "path": "9"}],
            "Normalize, own.Layer",
        ),
        ("modules.json", lambda m: m[:2] + m[4:], "takes 48, not 64"),
        ("modules.json", lambda m: [m[0], m[1] | {"path": "gone"}], "cannot read"),
        ("1_Pooling/config.json", lambda c: c | {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", lambda c: c | {"activation_function": "os.abort"}, "os.abort"),
        ("2_Dense/config.json", lambda c: c | {"out_features": 5}, "cannot load the Dense"),
        ("sentence_bert_config.json", lambda c: {"modality_config": {"message": {}}}, "template"),
        ("modules.json", lambda m: [m[0], m[1] | {"path": "../1_Pooling"}], "path"),
    ],
)
def test_files_that_would_give_other_vectors_are_refused(
    load, prompted, tmp_path, name, change, cause
):
    with pytest.raises(LoadError, match=cause):
        load(edited(prompted, tmp_path, name, change))
