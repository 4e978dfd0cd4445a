"""A model as the base of adapters: it reads an adapter's folder, and refuses what does not fit.

The ingress and the replicas both ask it, so it imports no runtime.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from deployments.adapters.folders import read_whole, weights_name
from deployments.adapters.layout import ITS_OWN_BASE, Layout, match_layout
from deployments.adapters.lora import Lora, OwnText
from deployments.adapters.modules import HEAD, Module, described_modules, stored_modules
from deployments.adapters.peft_config import OWN_MODEL, LoraConfig
from deployments.errors import LoadError
from deployments.files.float_tensors import FLOAT_TYPES, Floats, FloatTensors
from deployments.files.names import ADAPTER_CONFIG
from deployments.files.sources import Source
from deployments.files.stored_tensors import StoredTensors
from deployments.files.tensor_headers import Header, read_header
from deployments.models.description import Description
from deployments.models.registry import own_name
from deployments.protocol.specs import BaseSpec, GenerativeSpec
from deployments.sizing.model_sampling import stated_defaults

_CACHED_REPO = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
# What publishers add to the name of the same weights in another format.
_FORMAT_WORDS = re.compile(
    r"awq|gptq|gguf|bnb|unsloth|hf|meta|mlx|onnx|quantized|dynamic|block|static|sharded|safetensors"
    r"|\d+bits?|(int|fp|bf|nf|f|mxfp|nvfp)\d+|w\d+a\d+|g\d+|i?q\d\w*|i1|imatrix"
)
_SAMPLE_ROWS, _SLAB_ROWS = 16, 4096
_ROUNDING = 2**-7  # of a weight that was saved again in 16 bits


class AdapterBase:
    def __init__(self, spec: GenerativeSpec, description: Description | None) -> None:
        self._spec, self._description = spec, description
        # Adapters that were trained alike differ in nothing that these read.
        self._layout = lru_cache(16)(self._match_layout)
        self._is_same_model = lru_cache(64)(self._compare_with)

    def read(self, folder: Path) -> Lora:
        """It reads no factors. Raises LoadError, which names no folder."""
        header, files = read_whole(folder)
        file, config = folder / weights_name(folder), files.get(ADAPTER_CONFIG, {})
        shapes = tuple((name, each.shape) for name, each in header.tensors.items())
        layout = self._layout(json.dumps(config), shapes)
        if (stated := config.get("base_model_name_or_path")) and not self._is_same_model(stated):
            raise LoadError(
                f"it is for another base model, {_shown(stated)}. {ITS_OWN_BASE}. If this model "
                f"has those weights, correct base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        if file.suffix == ".safetensors":
            self._check_tensors(file, header, layout)
        return Lora(file, header, layout, self._own_text(files))

    @cached_property
    def _modules(self) -> Mapping[str, Module]:
        if self._description:
            return described_modules(self._description)
        return stored_modules(StoredTensors.read(Source.of(self._spec)).infos)

    def _match_layout(self, config: str, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Layout:
        unused = self._description.unused if self._description else ()
        return match_layout(LoraConfig.of(json.loads(config)), dict(shapes), self._modules, unused)

    def _own_text(self, files: Mapping[str, Any]) -> OwnText:
        name = "generation_config.json"
        defaults = stated_defaults(files[name], self._spec, name) if name in files else None
        try:
            return OwnText.of(files, defaults)
        except (TypeError, KeyError, ValueError) as error:
            raise LoadError(f"its tokenizer's settings are not as expected: {error!r}") from None

    def _check_tensors(self, file: Path, header: Header, layout: Layout) -> None:
        for name in (name for each in layout.updates for name in (each.a, each.b)):
            if (dtype := header.tensors[name].dtype) not in FLOAT_TYPES:
                raise LoadError(f"its {name} is {dtype}, and not floats")
        if not layout.saved_whole or not (source := Source.of(self._spec)).on_disk():
            return
        assert self._description
        tables = {HEAD: self._description.lm_head}
        with FloatTensors(file, header) as tensors:
            for own, key in layout.saved_whole.items():
                matrix = tables.get(own) or self._description.embedding.tokens
                for top in range(0, matrix.outputs, _SLAB_ROWS):
                    rows = slice(top, top + _SLAB_ROWS)
                    ours = _stored_rows(source, f"{matrix.name}.weight", rows)
                    if ours is None or not _is_close(tensors.read(key, rows), ours):
                        raise LoadError(f"it has a whole {own} of its own. {OWN_MODEL}")

    def _compare_with(self, stated: str) -> bool:
        """By their weights if both are here, else by their hub ids. A path alone says nothing."""
        if cached := _CACHED_REPO.search(stated):
            stated = f"{cached[1]}/{cached[2]}"
        ours = Source.of(self._spec)
        try:
            theirs = Source.of(BaseSpec(source=stated, local_files_only=True))
        except LoadError:
            return True
        if ours.repo_id and ours.repo_id.lower() == theirs.repo_id.lower():
            return True
        with suppress(LoadError):
            name = f"{next(iter(self._modules))}.weight"
            first, second = (_stored_rows(s, name, slice(_SAMPLE_ROWS)) for s in (ours, theirs))
            if first is not None and second is not None:
                return _is_close(first, second)
        are_hub_ids = "/" in ours.repo_id and "/" in theirs.repo_id
        return not are_hub_ids or _model_words(ours.repo_id) == _model_words(theirs.repo_id)


def _stored_rows(source: Source, own: str, rows: slice) -> Floats | None:
    """None unless the model is on disk with that tensor as floats, in safetensors."""
    if not (folder := source.on_disk()):
        return None
    for file in source.weight_files(source.list_files()):
        header = read_header(source, file) if file.endswith(".safetensors") else Header({})
        for name, info in header.tensors.items():
            if name.endswith(own) and own_name(name) == own and info.dtype in FLOAT_TYPES:
                with FloatTensors(folder / file, header) as tensors:
                    return tensors.read(name, rows)
    return None


def _is_close(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, _ROUNDING, 1e-6)


def _model_words(repo_id: str) -> str:
    name = repo_id.lower().rpartition("/")[2]
    name = re.sub(r"^[a-z][\w-]*?_(?=[a-z]+\w*[-.])", "", name)  # as in bartowski/google_gemma-3
    return "".join(w for w in re.split(r"[-.]", name) if not _FORMAT_WORDS.fullmatch(w))


def _shown(stated: str) -> str:
    """Clients may read it, so it has no directory."""
    return Path(stated).name if stated.startswith(("/", "~", ".")) else stated[:100]
