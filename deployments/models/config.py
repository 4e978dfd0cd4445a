"""A config as a family reads it. What it leaves unread must not change what the model computes."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from deployments.files.transformers_catalog import config_defaults
from deployments.models.description import Activation, Inexact, Matrix, Vector, require

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_NOT_COMPUTED = re.compile(
    r"\w*(dropout|pdrop|_token_id)|initializer_\w+|summary_\w+|use_cache|max_position_embeddings"
    r"|tie_word_embeddings|output_router_logits|router_(aux_loss_coef|jitter_noise)|pretraining_tp"
)
# transformers reads these of any config, whether or not its class declares them.
_GENERAL_DEFAULTS = {
    "is_causal": True,
    "is_decoder": False,
    "add_cross_attention": False,
    "per_layer_config": None,
    "attention_chunk_size": None,
    "layer_types": None,
    "pruned_heads": None,
}
_MOST_PARTS = 4096  # layers, or experts in a layer


class ConfigReader:
    """`c[key]` is the file's value, or else transformers' default. It also names tensors."""

    def __init__(
        self,
        model_type: str,
        values: Mapping[str, Any],
        tensors: Collection[str] = (),
        origin: str = "transformers",
    ) -> None:
        """`origin` is `gguf`, `native`, `transformers`, or the type of a multimodal wrapper."""
        self.model_type, self.origin = model_type, origin
        self._defaults = {**_GENERAL_DEFAULTS, **config_defaults(model_type)}
        self._values, self._tensors = values, tensors
        self._read: set[str] = set()

    @property
    def is_gguf(self) -> bool:
        return self.origin == "gguf"

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key, self._defaults.get(key))

    def size(self, *keys: str, default: int | None = None) -> int:
        """The last key is the config class's own. One before it is an alias, and counts first."""
        values = [self[key] for key in keys]
        stated = (value for key, value in zip(keys, values, strict=True) if key in self)
        value: Any = next(stated, values[-1])
        value = default if value is None else value
        require(type(value) is int and value > 0, f"its {keys[-1]} is {value!r}")
        return int(value)

    def indexes(self, *keys: str) -> range:
        """Of layers or of experts."""
        count = self.size(*keys)
        require(count <= _MOST_PARTS, f"its {keys[-1]} is {count}")
        return range(count)

    def activation(self, key: str) -> Activation:
        require(self[key] in _ACTIVATIONS, f"its {key} is {self[key]}")
        return _ACTIVATIONS[self[key]]

    def layer_types(self, usual: Sequence[str], *known: str) -> Sequence[str]:
        """The config's list, or else the `usual` one. Besides `known`, there is full attention."""
        kinds: Sequence[str] = self["layer_types"] or usual
        require(len(kinds) == len(usual), f"it lists {len(kinds)} layer_types")
        if others := {*kinds} - {"full_attention", *known}:
            raise Inexact(f"it has {min(others)} layers")
        return kinds

    def skip(self, *keys: str) -> None:
        """These change nothing."""
        self._read.update(keys)

    def check_all_read(self) -> None:
        """A key that no config class declares is one that transformers ignores as well."""
        for key in sorted(self._values.keys() & self._defaults.keys() - self._read):
            value, default = self._values[key], self._defaults[key]
            is_default = value == default or not (value or default)
            require(is_default or _NOT_COMPUTED.fullmatch(key), f"it sets {key} to {value!r:.40}")

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def stored_shape(self, tensor: str) -> tuple[int, ...]:
        """Empty unless `tensors` maps names to tensors, or to their headers."""
        return tuple(self._tensors[tensor].shape) if isinstance(self._tensors, Mapping) else ()

    def vector(self, name: str, *shape: int) -> Vector:
        return Vector(name, shape)

    def has_bias(self, module: str, stated: object) -> bool:
        """Only transformers' configs say which layers have one."""
        return self.has(f"{module}.bias") if self.origin in ("gguf", "native") else bool(stated)

    def matrix(self, name: str, outputs: int, inputs: int, bias: object = False) -> Matrix:
        return Matrix(name, range(outputs), inputs, outputs, self.has_bias(name, bias))
