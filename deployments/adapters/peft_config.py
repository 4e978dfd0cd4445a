"""What an adapter_config.json asks for: which modules, at which rank and scale.

It is read without peft, which needs torch. A key that is not known to be harmless is refused.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deployments.errors import LoadError
from deployments.files.names import ADAPTER_CONFIG, TRAINING_KEYS

OWN_MODEL = "List it under `models` as a model of its own, which merges it"

_WITHOUT_EFFECT = TRAINING_KEYS | {
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "megatron_config", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    "ensure_weight_tying",  # the weights have both of the tied layers
}
# The others, such as PiSSA, change the base model's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_Rank = Annotated[int, Field(ge=1, le=16384)]  # the C kernel keeps as many floats on its stack


class LoraConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[re.Pattern[str], _Rank] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    target_modules: list[str] | re.Pattern[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[re.Pattern[str]] | re.Pattern[str] | None = None

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Self:
        """Raises LoadError."""
        plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
        for key, value in {"peft_type": "nothing", **stated}.items():
            is_harmless = key in _WITHOUT_EFFECT or key.startswith("unsloth_")
            is_read = key in cls.model_fields or value in plain.get(key, ())
            if value and not (is_harmless or is_read):
                raise LoadError(
                    f"{ADAPTER_CONFIG} sets {key} to {str(value)[:80]}, so it cannot run "
                    f"unmerged. {OWN_MODEL}"
                )
        try:
            return cls.model_validate(stated)
        except ValidationError as error:
            problem = error.errors()[0]
            raise LoadError(f"{problem['loc'][0]} in {ADAPTER_CONFIG}: {problem['msg']}") from None

    def rank(self, name: str) -> int:
        return int(_by_pattern(self.rank_pattern, name, self.r))

    def scale(self, name: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, name, self.lora_alpha), self.rank(name)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, name)

    def targets_module(self, name: str) -> bool | None:
        """None if that depends on the model's own classes."""
        targets = self.target_modules
        if targets is None or targets == re.compile("all-linear"):
            return None
        if _matches(self.exclude_modules, name) or not _matches(targets, name):
            return False
        layers = self.layers_to_transform
        if not isinstance(targets, list) or name in targets or layers is None or layers == []:
            return True
        return self._layer_of(name) in (layers if isinstance(layers, list) else [layers])

    def _layer_of(self, name: str) -> int | None:
        stated = self.layers_pattern if isinstance(self.layers_pattern, list) else []
        stated = [self.layers_pattern] if isinstance(self.layers_pattern, re.Pattern) else stated
        for layers in [each.pattern for each in stated if each.pattern] or [r"[^.]*"]:
            if found := re.match(rf"(?:^|.*?\.){layers}\.(?P<index>\d+)\.", name):
                return int(found["index"])
        return None


def _matches(names: list[str] | re.Pattern[str] | None, name: str) -> bool:
    if isinstance(names, re.Pattern):
        return names.fullmatch(name) is not None
    return any(f".{name}".endswith(f".{each}") for each in names or ())


def _by_pattern(values: Mapping[re.Pattern[str], float] | None, name: str, usual: float) -> float:
    """That of the first pattern which matches the name's last parts."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    for pattern, value in (values or {}).items():
        if any(pattern.fullmatch(name, start) for start in starts):
            return value
    return usual
