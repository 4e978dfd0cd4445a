"""Which of a model folder's files are its weights and settings, by their names alone."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

WEIGHT_SUFFIXES = (".gguf", ".onnx", ".safetensors", ".bin", ".pt")
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"),
    *("sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
)
ADAPTER_CONFIG = "adapter_config.json"
# Trainers and early versions of peft write these into it. They concern training alone.
TRAINING_KEYS = frozenset({"merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"})
MODULES_FILE = "modules.json"  # sentence-transformers' list of pooling and dense layers
TEMPLATES_FOLDER = "additional_chat_templates"  # those beside the default, such as `tool_use`

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SIDE_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")
# The side files that transformers, peft, sentence-transformers and the quantisers read.
_SETTINGS = (
    *("config.json", "generation_config.json", "*processor_config.json", "*quant*config.json"),
    *(ADAPTER_CONFIG, MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes"),
    *("*.model", "*.tiktoken", "*.spm", "chat_template.*", f"{TEMPLATES_FOLDER}/*"),
)
# A repository often has the same weights in several formats. The first that matches is used.
_WEIGHT_FORMATS = (
    "model.safetensors",  # Whisper's largest has float32 shards beside it
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "best_model.pt",
    "model.pt",
    "ckpt.pt",
    "*.onnx",
)
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# A vision projector, or the statistics that a quantiser used.
_GGUF_COMPANION = re.compile(r"mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


def pick_weights(names: Collection[str]) -> list[str]:
    """The weight files to load from among a folder's file names. Of a split GGUF, its first."""
    whole = [name for name in names if "/" not in name and name not in _ADAPTER_WEIGHTS]
    for pattern in _WEIGHT_FORMATS:
        if found := sorted(name for name in whole if fnmatch(name, pattern)):
            return found
    return adapter_weights(names) or gguf_models(whole) or gguf_models(names)


def adapter_weights(names: Collection[str]) -> list[str]:
    return [name for name in _ADAPTER_WEIGHTS if name in names and ADAPTER_CONFIG in names][:1]


def gguf_models(names: Collection[str], gguf_type: str | None = None) -> list[str]:
    """The first file of each GGUF model, or of each whose name or folder has that type."""
    models = {
        gguf_parts(name)[0]
        for name in names
        if name.endswith(".gguf") and not _GGUF_COMPANION.search(name)
    }
    if gguf_type is None:
        return sorted(models)
    # F16 is not BF16, and Q4_K is not Q4_K_M.
    whole_word = re.compile(rf"(?<![a-z\d]){re.escape(gguf_type)}(?!\w)", re.IGNORECASE)
    return sorted(filter(whole_word.search, models))


def gguf_parts(name: str) -> list[str]:
    """All the files of a GGUF model that may be split, given any one."""
    split = _GGUF_PART.fullmatch(name)
    if split is None:
        return [name]
    parts = [f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf" for part in range(int(split[2]))]
    return parts or [name]


def shard_index(shard: str) -> str | None:
    """The file that lists the shards of this checkpoint, if it has several."""
    if "-of-" not in shard:
        return None
    return (
        "pytorch_model.bin.index.json" if shard.endswith(".bin") else "model.safetensors.index.json"
    )


def side_files(names: Collection[str]) -> list[str]:
    """Every file that may be a config, a vocabulary, a template or remote code."""
    return [
        name
        for name in names
        if "/" not in name.removeprefix(f"{TEMPLATES_FOLDER}/") and name.endswith(_SIDE_SUFFIXES)
    ]


def settings_files(names: Collection[str], with_code: bool = False) -> list[str]:
    """The side files that change results. A training log or an evaluation's scores do not."""
    patterns = (*_SETTINGS, "*.py") if with_code else _SETTINGS
    return [name for name in side_files(names) if any(fnmatch(name, each) for each in patterns)]


def onnx_data_files(names: Collection[str], weights: str) -> list[str]:
    """Where a large ONNX model keeps its tensors."""
    return [name for name in names if name.startswith((f"{weights}_data", f"{weights}.data"))]


def module_folders(modules: list[Any], with_optional: bool = True) -> list[str]:
    """The folders that a modules.json names. That of a normalising module may be missing."""
    return [
        str(module["path"])
        for module in modules
        if isinstance(module, dict) and module.get("path")
        if with_optional or not str(module.get("type")).endswith("Normalize")
    ]


def module_files(names: Collection[str], folder: str) -> list[str]:
    """The config and weights of the sentence-transformers module in `folder`."""
    inside = [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]
    return [f"{folder}/{name}" for name in (*side_files(inside), *pick_weights(inside))]
