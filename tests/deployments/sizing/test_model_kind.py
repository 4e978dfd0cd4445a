"""The plan knows a model's kind from its files, and refuses what would not load."""

import json

import pytest

from deployments.errors import LoadError
from deployments.sizing.model_kind import read_kind
from deployments.sizing.shares import PlanError, standalone_share
from tests.support.planning import CONFIGS, spec, write_model

QWEN3 = CONFIGS["qwen3"] | {"architectures": ["Qwen3ForCausalLM"]}
POOLED = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": 256},
}
REWARD = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
WHISPER = {
    **{"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
    **{"d_model": 1280, "encoder_layers": 32, "decoder_layers": 4, "vocab_size": 51866},
    **{"encoder_attention_heads": 20, "max_target_positions": 448, "is_encoder_decoder": True},
}
MODELS = {
    "chat": (CONFIGS["135m"], {}, "chat"),
    "gpt2": (CONFIGS["gpt2"], {}, "gpt"),
    "cross-encoder": (CONFIGS["bert"], {}, "reranker"),
    "kalm": (CONFIGS["kalm"], {}, "reranker"),
    "Qwen3-Reranker": (QWEN3, {}, "reranker"),
    "encoder": (CONFIGS["bert"] | {"architectures": ["BertModel"]}, POOLED, "embedding"),
    "masked-lm": (CONFIGS["bert"] | {"architectures": ["BertForMaskedLM"]}, {}, "embedding"),
    "pooled-decoder": (QWEN3, POOLED, "embedding"),
    "sentiment": (CONFIGS["bert"] | {"id2label": {"0": "BAD", "1": "GOOD"}}, {}, "classifier"),
    "toxicity": (CONFIGS["bert"] | {"id2label": {"0": "toxicity"}}, {}, "classifier"),
    "three-labels": (CONFIGS["bert"] | {"num_labels": 3}, {}, "classifier"),
    "reward": (CONFIGS["135m"] | REWARD, {}, "classifier"),
    "whisper": (WHISPER, {}, "transcription"),
}


def write(tmp_path, name):
    config, files, _ = MODELS[name]
    folder = write_model(tmp_path / name, config)
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_the_kind_that_is_read_plans(tmp_path, name):
    folder = write(tmp_path, name)
    assert read_kind(str(folder)) == MODELS[name][2]
    assert standalone_share(spec(folder, MODELS[name][2]), "cpu").memory_bytes


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "chat") for name in ("encoder", "masked-lm", "pooled-decoder", "cross-encoder")),
        *((name, "reranker") for name in ("chat", "gpt2", "encoder", "pooled-decoder")),
        *((name, "embedding") for name in ("chat", "cross-encoder", "kalm")),
        ("kalm", "action"),
        *((name, "classifier") for name in ("chat", "encoder", "whisper")),
        *((name, "transcription") for name in ("chat", "sentiment")),
        *((name, kind) for name in ("sentiment", "whisper") for kind in ("chat", "reranker")),
    ],
)
def test_a_wrong_kind_is_refused_with_the_right_one(tmp_path, name, kind):
    with pytest.raises(PlanError, match=f"[Ss]et `kind: {MODELS[name][2]}`"):
        standalone_share(spec(write(tmp_path, name), kind), "cpu")


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["BertForTokenClassification"]},
        {"model_type": "whisper", "architectures": ["WhisperForAudioClassification"]},
        {"model_type": "t5", "architectures": ["T5Model"], "is_encoder_decoder": True},
    ],
)
def test_a_model_of_no_kind(tmp_path, changes):
    folder = write_model(tmp_path / "m", CONFIGS["bert"] | changes)
    with pytest.raises(LoadError, match="no kind serves"):
        read_kind(str(folder))
    for kind in ("chat", "reranker"):
        with pytest.raises(PlanError, match="no kind serves"):
            standalone_share(spec(folder, kind), "cpu")


@pytest.mark.parametrize(
    "labels", ["LABEL_0", "score", "yes", "LABEL_0 LABEL_1", "0 1", "no yes", "irrelevant relevant"]
)
def test_labels_that_name_no_classes_are_a_rerankers(tmp_path, labels):
    config = CONFIGS["bert"] | {"id2label": dict(enumerate(labels.split()))}
    assert read_kind(str(write_model(tmp_path / "m", config))) == "reranker"


@pytest.mark.parametrize(
    ("name", "changes", "backend", "cause"),
    [
        ("whisper", {}, "onnx", "onnx runs no transcription model. Use transformers"),
        ("whisper", {}, "vllm", "vllm runs no transcription model. Use transformers"),
        ("whisper", {"max_source_positions": 500}, "auto", "max_source_positions"),
        ("reward", {"pad_token_id": None}, "onnx", "no pad_token_id. Use transformers"),
        (
            "sentiment",
            {"model_type": "bart", "is_encoder_decoder": True},
            "onnx",
            "encoder-decoder",
        ),
        ("sentiment", {"model_type": "deberta-v2"}, "vllm", "vllm has no"),
    ],
)
def test_a_backend_that_cannot_run_it_says_so_in_the_plan(tmp_path, name, changes, backend, cause):
    config, _, kind = MODELS[name]
    folder = write_model(tmp_path / name, config | changes)
    with pytest.raises(PlanError, match=cause):
        standalone_share(spec(folder, kind, backend=backend), "cpu")


def test_an_unknown_architecture_needs_its_own_trusted_code(tmp_path):
    unknown = CONFIGS["135m"] | {"model_type": "novel"}
    with pytest.raises(PlanError, match="does not know the model type 'novel'"):
        standalone_share(spec(write_model(tmp_path / "a", unknown)), "cpu")
    folder = write_model(tmp_path / "b", unknown | {"auto_map": {"AutoConfig": "novel.Config"}})
    with pytest.raises(PlanError, match="set `trust_remote_code`"):
        standalone_share(spec(folder), "cpu")
    assert standalone_share(spec(folder, trust_remote_code=True), "cpu").backend == "transformers"


@pytest.mark.parametrize("name", ["encoder", "pooled-decoder"])
def test_an_embedder_reads_as_much_as_its_maker_says(tmp_path, name):
    folder = write(tmp_path, name)
    share = standalone_share(spec(folder, "embedding", backend="transformers"), "cpu")
    assert (share.max_context, share.kv_tokens) == (256, 0)
    assert standalone_share(spec(folder, "embedding", max_context=400), "cpu").max_context == 400
    (folder / "sentence_bert_config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 128}')
    assert standalone_share(spec(folder, "embedding"), "cpu").max_context == 128


def test_an_embedder_with_a_module_that_cannot_run_is_refused(tmp_path):
    folder = write(tmp_path, "encoder")
    modules = [*POOLED["modules.json"], {"path": "2_Own", "type": "own.Whitening"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(LoadError, match=r"own\.Whitening"):
        standalone_share(spec(folder, "embedding"), "cpu")
