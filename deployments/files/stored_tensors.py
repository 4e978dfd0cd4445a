"""The tensors in a checkpoint's files, and the few that a loader may leave out.

Every loader of safetensors or pickles asks here, so that all of them read the same files and drop
the same tensors. Any other tensor that a model has no place for stops its load.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from deployments.errors import LoadError
from deployments.files.model_config import Config, number, text_config
from deployments.files.names import ADAPTER_CONFIG, shard_index
from deployments.files.sources import Source
from deployments.files.tensor_headers import TensorInfo, read_header

_HARMLESS = re.compile(
    # Buffers that older code saved, and that a model computes from its config.
    r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|position_ids|token_type_ids|inv_freq"
    r"|(cos|sin)_cached|embed_positions\.weights|_float_tensor|_extra_state|version)$"
    # Left in the published DeBERTa-v3 and ELECTRA files.
    r"|_embeddings\._weight$|(^|\.)embeddings_project\."
    # Heads that only training or speculative decoding reads.
    r"|(^|\.)(mtp\w*|medusa_head|v_head|value_head|multiple_choice_head)\."
    # Towers and their projectors, which text never passes through.
    r"|^(model\.)?\w*(vision|visual|audio|image|multi_modal|mm_projector|connector|merger)"
)
# A quantiser's scales for activations and the KV cache, which are not rounded here.
_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_scale$")
_OTHER_HEADS = re.compile(
    r"^(\w+\.)?pooler\.|^(cls|lm_head|embed_out|head|decoder|predictions|sop_classifier|classifier"
    r"|pre_classifier|score|qa_outputs|vocab_\w+|(lm|mask|discriminator|generator)_predictions)\."
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_INTEGERS = ("I8", "U8", "I16", "I32", "I64", "CharStorage", "ByteStorage", "IntStorage")
_HEAD = "lm_head.weight"


def is_harmless(name: str, config: Config, generates: bool = True) -> bool:
    """Whether results are the same without this tensor, which the model has no place for.

    A model that `generates` no text may also come with the heads of other tasks.
    """
    if _HARMLESS.search(name) or (not generates and _OTHER_HEADS.search(name)):
        return True
    config = text_config(config)
    if config.get("quantization_config") and _ACTIVATION_SCALE.search(name):
        return True
    # Multi-token prediction, saved as further layers.
    first = number(config, "num_hidden_layers", default=0)
    count = number(config, *_MTP_LAYER_COUNTS, default=0)
    layer = _LAYER.search(name)
    return layer is not None and first <= int(layer[1]) < first + count


def checkpoint_files(source: Source) -> list[str]:
    """The weight files that transformers would read. An earlier save may have left others."""
    names = source.list_files()
    found = source.weight_files(names)
    if whole := [name for name in found if name in ("model.safetensors", "pytorch_model.bin")]:
        return whole
    if (index := shard_index(found[0])) and index in names:
        found = sorted({*source.read_json(index).get("weight_map", {}).values()}) or found
        if absent := [name for name in found if name not in names]:
            raise LoadError(f"{index} in {source} lists {absent[0]}, which is missing. Restore it")
    return found


def refuse_adapter_beside(source: Source) -> None:
    """For a loader that merges none. transformers applies an adapter that lies beside weights."""
    if ADAPTER_CONFIG in source.list_files():
        raise LoadError(
            f"{source} has an {ADAPTER_CONFIG} beside its weights. Use `backend: transformers`, "
            "which applies it, or remove it if the weights have it merged already"
        )


@dataclass(frozen=True)
class StoredTensors:
    source: Source
    infos: dict[str, TensorInfo]
    files: dict[str, str]  # by tensor

    @classmethod
    def read(cls, source: Source) -> "StoredTensors":
        stored = cls(source, {}, {})
        for file in checkpoint_files(source):
            for name, info in read_header(source, file).tensors.items():
                stored.infos[name], stored.files[name] = info, file
        return stored

    def file_of(self, name: str) -> str:
        """For an error. transformers renames some tensors, whose file is then not known."""
        file = self.files.get(name)
        return f"{file} in {self.source}" if file else f"the checkpoint in {self.source}"

    def check_unused(self, names: Collection[str], config: Config, generates: bool = True) -> None:
        """Raises LoadError unless these tensors, which the model has no place for, are harmless."""
        unused = sorted(
            name
            for name in names
            if not is_harmless(name, config, generates) and not self._is_zero_offset(name)
        )
        if unused:
            others = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
            raise LoadError(
                f"{self.file_of(unused[0])} has {unused[0]}{others}, which the model that "
                "config.json describes would ignore. Use the config.json that these weights were "
                "saved with, or remove the tensors if the model does not need them"
            )

    def check_floats(self) -> None:
        """For a checkpoint that names no quantisation: a loader would take codes for values."""
        for name, info in self.infos.items():
            if name.endswith(".weight") and info.dtype in _INTEGERS:
                raise LoadError(
                    f"{self.file_of(name)} has {name} as {info.dtype}, and config.json has no "
                    "quantization_config that says how to read it. Use the original weights"
                )

    def check_tied_head(self, is_tied: bool) -> None:
        """For a loader that drops a tied head. transformers keeps one that is not the embedding."""
        embedding = next((n for n in self.infos if n.endswith("model.embed_tokens.weight")), None)
        if not (is_tied and embedding and self.files.get(_HEAD, "").endswith(".safetensors")):
            return
        if not self._load(_HEAD).equal(self._load(embedding)):
            raise LoadError(
                f"{self.file_of(_HEAD)} has an {_HEAD} that differs from the embedding, though "
                "config.json sets tie_word_embeddings. Set it to false, or use "
                "`backend: transformers`"
            )

    def _is_zero_offset(self, name: str) -> bool:
        """Quantisers save zeros as the bias or the zero point of a layer that has none."""
        is_readable = self.files.get(name, "").endswith(".safetensors")
        is_offset = name.endswith((".bias", "_zero_point"))
        return is_readable and is_offset and not self._load(name).any()

    def _load(self, name: str) -> Any:
        try:
            with safe_open(self.source.fetch_file(self.files[name]), "pt") as file:
                return file.get_tensor(name)
        except SafetensorError as error:
            raise LoadError(f"{self.file_of(name)} is damaged: {error}") from error
