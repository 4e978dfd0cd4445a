"""What sentence-transformers' files say is applied, or the model is refused."""

import inspect
import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoTokenizer

from deployments.backends.loading import load_model
from deployments.errors import LoadError
from deployments.protocol.messages import EmbedRequest, ScoreRequest
from deployments.scoring.sentence_files import MODEL_KEYS, MODULE_KEYS, TRANSFORMER_FILES
from deployments.sizing.model_kind import read_kind
from deployments.sizing.shares import PlanError, standalone_share
from tests.support import tiny_rerankers as tiny
from tests.support.models import fetch
from tests.support.planning import spec
from tests.support.tiny_embedders import (
    ALL_MINILM,
    PROMPTS,
    TEXTS,
    WIDTH,
    assert_close,
    dense_layers,
    reference,
    save_embedder,
    vectors,
)

pytestmark = pytest.mark.slow

BERT, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE, TOKENIZER = "1_Pooling/config.json", "2_Dense/config.json", "tokenizer_config.json"
LONG = "Green tea is steamed. " * 30 + "Paris is the capital of France."
PAIRS = [*tiny.PAIRS[:3], ("Tea", LONG)]
PAIR_TEMPLATE = tiny.qwen3_prompt(
    "{{ messages[-2].content }}",
    "{{ messages[-1].content }}",
    "{{ messages[0].content if messages | length > 2 else 'Find tea' }}",
)

# A file, a key, its values, and whether the model must still be served.
EMBEDDER_CHANGES = [
    *((BERT, key, [16, 40, 200], True) for key in ("max_seq_length", "query_length")),
    (BERT, "document_length", [24, 160], True),
    (BERT, "do_lower_case", [True], True),
    (BERT, "unpad_inputs", [True, False], True),
    (BERT, "query_expansion", [{"strategy": "fixed", "length": 32}], False),
    (BERT, "tokenizer_name_or_path", ["other/tokenizer"], False),
    (BERT, "transformer_task", ["fill-mask", "text-generation"], False),
    (BERT, "module_output_name", ["sentence_embedding"], False),
    (BERT, "modality_config", [{"text": {"method_output_name": ["hidden_states", 1]}}], False),
    *((BERT, "processing_kwargs", [{key: {"max_length": 20}}], True) for key in ("text", "common")),
    (BERT, "processing_kwargs", [{"image": {"do_resize": False}}], True),
    (BERT, "processing_kwargs", [{"text": {"add_special_tokens": False}}], False),
    *(
        change
        for key in ("tokenizer_args", "processor_kwargs")
        for change in (
            (BERT, key, [{"add_eos_token": True}], True),
            (BERT, key, [{"model_max_length": 20}, {"add_prefix_space": True}], True),
            (BERT, key, [{"padding_side": "left", "max_length": 8, "truncation": True}], True),
            (BERT, key, [{"tokenizer_file": "other.json"}], False),
        )
    ),
    *(
        change
        for key in ("config_args", "config_kwargs")
        for change in (
            (BERT, key, [{"num_hidden_layers": 1}, {"rms_norm_eps": 0.5}], False),
            (BERT, key, [{"hidden_size": WIDTH, "attention_dropout": 0.5}], True),
        )
    ),
    *(
        change
        for key in ("model_args", "model_kwargs")
        for change in (
            (BERT, key, [{"variant": "ema"}, {"key_mapping": {"layers.0": "layers.1"}}], False),
            (BERT, key, [{"attn_implementation": "eager"}, {"dtype": "float32"}], True),
        )
    ),
    (TOKENIZER, "split_special_tokens", [True], True),
    (TOKENIZER, "model_max_length", [18, 50], True),
    (POOLING, "pooling_mode", ["cls", "max", "weightedmean", ["lasttoken"]], True),
    (POOLING, "include_prompt", [False], True),
    (DENSE, "activation_function", ["torch.nn.ReLU", "torch.nn.modules.linear.Identity"], True),
    (DENSE, "bias", [False], False),
    (DENSE, "use_residual", [True], False),
    (DENSE, "module_input_name", ["token_embeddings"], False),
    ("3_Normalize/config.json", "module_output_name", ["unit"], False),
    (MODEL, "prompts", [{"query": "Paris ", "document": None}, {}], True),
    (MODEL, "default_prompt_name", ["query", "document"], True),
    (MODEL, "truncate_dim", [8, 100], True),
    (MODEL, "similarity_fn_name", ["dot"], True),
    (MODEL, "model_type", ["SparseEncoder", "MultiVectorEncoder"], False),
    (MODEL, "requirements", [{"transformers": ">=5"}], True),
    (MODEL, "requirements", [{"transformers": "<5"}, {"pytorch": {"specifier": "<2"}}], False),
    *((file, "from_next_year", [True, 3, "x"], False) for file in (BERT, MODEL, POOLING, DENSE)),
]
RERANKER_CHANGES = [
    (BERT, "max_seq_length", [24, 40], True),
    (BERT, "do_lower_case", [True], True),
    (BERT, "tokenizer_args", [{"model_max_length": 30}], True),
    (BERT, "config_args", [{"num_hidden_layers": 1}], False),
    (BERT, "transformer_task", ["feature-extraction"], False),
    (TOKENIZER, "model_max_length", [24, 40], True),
    (MODEL, "default_prompt_name", ["query"], True),
    (MODEL, "activation_fn", ["torch.nn.Identity"], True),
    (MODEL, "activation_fn", ["torch.nn.Tanh"], False),
    ("config.json", "sentence_transformers", [{"activation_fn": "torch.nn.Tanh"}], False),
    ("config.json", "sbert_ce_default_activation_function", ["torch.nn.ReLU"], False),
    (MODEL, "from_next_year", [True], False),
]


@pytest.fixture
def serve():
    """Plans a model and loads it, as a fleet does."""
    models = []

    def serve(folder, kind="embedding", **settings):
        wanted = spec(folder, kind, backend="transformers", **settings)
        share = replace(standalone_share(wanted, "cpu"), threads=torch.get_num_threads())
        models.append(load_model(wanted, [share]).model)
        return models[-1]

    yield serve
    for model in models:
        model.close()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    layers = [*dense_layers()[:2], modules.LayerNorm(48), modules.Dropout()]
    torch.nn.init.normal_(layers[2].norm.weight)
    folder = tmp_path_factory.mktemp("embedder")
    return save_embedder(folder, "qwen3", layers=layers, prompts=PROMPTS)


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = tiny.save_cross_encoder(tmp_path_factory.mktemp("cross_encoder"))
    model = CrossEncoder(str(folder), prompts={"query": "What is "}, max_length=128)
    model.save(str(folder), create_model_card=False)
    return folder


def changed(folder, copy, file, key, value):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | {key: value}))
    return copy


def served_or_refused(serve, folder, kind, file, key, must_serve):
    try:
        return serve(folder, kind)
    except (LoadError, PlanError) as error:
        assert not must_serve, error
        assert file in str(error)
        assert key in str(error) or file == DENSE
        return None


async def assert_same_vectors(model, expected):
    texts = [*TEXTS[:2], "tea <|endoftext|> TEA", LONG]
    encoders = {None: "encode", "query": "encode_query", "document": "encode_document"}
    for role, name in encoders.items():
        found = await vectors(model, texts, role=role, truncate="auto")
        assert_close(found, getattr(expected, name)(texts, batch_size=1))


async def assert_same_margins(scorer, expected, pairs=PAIRS, instruction=None):
    found = await scorer.score(ScoreRequest(pairs, instruction))
    margins = expected.predict(pairs, prompt=instruction, activation_fn=torch.nn.Identity())
    assert_close([each.margin for each in found], margins)


@pytest.mark.parametrize("seed", range(len(EMBEDDER_CHANGES)))
async def test_an_embedder_with_one_key_changed_is_right_or_refused(
    serve, embedder, tmp_path, seed
):
    file, key, values, must_serve = EMBEDDER_CHANGES[seed]
    draw = random.Random(seed)
    folder = changed(embedder, tmp_path / "copy", file, key, draw.choice(values))
    if file == BERT:  # under any of the names that it has had
        file = (folder / BERT).rename(folder / draw.choice(TRANSFORMER_FILES)).name
    if model := served_or_refused(serve, folder, "embedding", file, key, must_serve):
        assert must_serve
        await assert_same_vectors(model, reference(folder))


@pytest.mark.parametrize(
    "file", [BERT, MODEL, POOLING, DENSE, "modules.json", "2_Dense/model.safetensors"]
)
@pytest.mark.parametrize("content", [None, "{", "[1]"], ids=["missing", "cut", "list"])
async def test_an_embedder_with_one_file_spoilt_is_right_or_refused(
    serve, embedder, tmp_path, file, content
):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    (folder / file).write_text(content) if content else (folder / file).unlink()
    if content is None and file in (BERT, MODEL):
        await assert_same_vectors(serve(folder), reference(folder))
    else:
        with pytest.raises((LoadError, PlanError), match=f"{file.split('/')[0]}|kind: chat"):
            serve(folder)


@pytest.mark.parametrize("seed", range(len(RERANKER_CHANGES)))
async def test_a_cross_encoder_with_one_key_changed_is_right_or_refused(
    serve, cross_encoder, tmp_path, seed
):
    file, key, values, must_serve = RERANKER_CHANGES[seed]
    value = random.Random(seed).choice(values)
    folder = changed(cross_encoder, tmp_path / "copy", file, key, value)
    if scorer := served_or_refused(serve, folder, "reranker", file, key, must_serve):
        assert must_serve
        await assert_same_margins(scorer, CrossEncoder(str(folder)))


def test_every_key_of_the_installed_library_is_accounted_for(embedder, cross_encoder):
    refused = {"query_expansion", "tokenizer_name_or_path", "init_weight", "init_bias"}
    for kind, keys in MODULE_KEYS.items():
        module = LogitScore if kind == "LogitScore" else getattr(modules, kind)
        taken = {*inspect.signature(module).parameters, *module.config_keys}
        assert taken - {*keys, *refused} <= {"model_name_or_path"}
    for folder in (embedder, cross_encoder):
        assert json.loads((folder / MODEL).read_text()).keys() <= {*MODEL_KEYS}


async def test_the_tokenizers_arguments_reach_it(serve, embedder, tmp_path):
    folder = changed(embedder, tmp_path / "copy", BERT, "tokenizer_args", {"add_eos_token": True})
    plain, with_eos = [await serve(x).embed(EmbedRequest(["tea"])) for x in (embedder, folder)]
    assert with_eos[0].tokens == plain[0].tokens + 1


async def test_a_tokenizer_that_cuts_on_the_left(serve, embedder, tmp_path):
    folder = changed(embedder, tmp_path / "copy", TOKENIZER, "truncation_side", "left")
    found = await vectors(serve(folder), [LONG], truncate="auto")
    assert_close(found, reference(folder).encode([LONG]))


@pytest.mark.parametrize("pooling", ["cls", "mean"], ids=["cls", "dense"])
async def test_an_adapter_brings_its_own_modules(serve, tmp_path, pooling):
    torch.manual_seed(0)
    layers = [modules.Dense(384, 16)] if pooling == "mean" else []
    body = modules.Transformer(str(fetch(ALL_MINILM)))
    model = SentenceTransformer(modules=[body, modules.Pooling(384, pooling), *layers])
    model.add_adapter(LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    assert not (tmp_path / "model.safetensors").exists()
    assert_close(await vectors(serve(tmp_path)), reference(tmp_path).encode(TEXTS))


async def test_an_adapter_makes_an_embedder_of_a_chat_model(serve, tmp_path):
    base = tiny.save_qwen3(tmp_path / "base")
    model = SentenceTransformer(str(base))
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save(folder := str(tmp_path / "adapter"), create_model_card=False)
    assert read_kind(folder) == "embedding"
    assert_close(await vectors(serve(folder)), model.encode(TEXTS))


async def test_an_instruction_is_the_prompt_of_a_cross_encoder_that_has_prompts(
    serve, cross_encoder
):
    scorer, expected = serve(cross_encoder, "reranker"), CrossEncoder(str(cross_encoder))
    await assert_same_margins(scorer, expected, instruction="Green tea ")


def save_yes_no(folder, template, answers=("no", "yes"), **settings):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_qwen3(folder))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    body = modules.Transformer(str(folder), transformer_task="text-generation")
    no, yes = tokenizer.convert_tokens_to_ids(list(answers))
    CrossEncoder(modules=[body, LogitScore(yes, no)], **settings).save(
        str(folder), create_model_card=False
    )
    return CrossEncoder(str(folder))


@pytest.mark.parametrize(
    "settings",
    [{"answers": ("0", "1")}, {"prompts": {"query": "Find Paris"}, "default_prompt_name": "query"}],
    ids=["tokens", "prompt"],
)
async def test_a_yes_no_rerankers_tokens_prompt_and_template(serve, tmp_path, settings):
    expected = save_yes_no(tmp_path, PAIR_TEMPLATE, **settings)
    assert read_kind(str(tmp_path)) == "reranker"
    await assert_same_margins(serve(tmp_path, "reranker"), expected, PAIRS[:3])


async def test_another_template_is_refused_unless_the_config_names_the_family(serve, tmp_path):
    save_yes_no(tmp_path, PAIR_TEMPLATE.replace("<Query>", "Question"))
    with pytest.raises(LoadError, match=r"modality_config\.message.*family: qwen3"):
        serve(tmp_path, "reranker")
    [found] = await serve(tmp_path, "reranker", family="qwen3").score(ScoreRequest(PAIRS[:1]))
    assert_close([found.margin], tiny.direct_qwen3(tmp_path, PAIRS[:1]))


def test_a_cross_encoder_made_of_other_modules_is_no_embedder(serve, tmp_path):
    tiny.save_cross_encoder(tmp_path, auto_class=AutoModel)
    head = modules.Dense(WIDTH, 1, module_output_name="scores")
    parts = [modules.Transformer(str(tmp_path)), modules.Pooling(WIDTH), head]
    CrossEncoder(modules=parts).save(str(tmp_path), create_model_card=False)
    assert read_kind(str(tmp_path)) == "reranker"
    with pytest.raises(LoadError, match=r"modules\.json lists Transformer, Pooling, Dense"):
        serve(tmp_path, "reranker")
