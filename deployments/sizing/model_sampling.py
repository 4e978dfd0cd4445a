"""What a model's maker says of how it generates: applied, or the model is refused."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.files.tensor_headers import read_header
from deployments.protocol.specs import ChatSpec, GenerativeSpec, SamplingDefaults

logger = logging.getLogger(__name__)

NOT_APPLIED: Mapping[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "min_length": 1,  # it counts the prompt
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
    "watermarking_config": None,
    "mirostat": 0,  # GGUF's
    "xtc_probability": 0,
}
"""Settings that change a reply and that the engine lacks, with the value that turns each off."""

GGUF_KEY = "fleetserve.generation_config"
"""Where a conversion keeps the model's settings, as JSON. The standard keys hold only a few."""

_GENERATION_CONFIG = "generation_config.json"
_GGUF_PREFIX = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# transformers once wrote its own defaults into every config.json, where they say nothing.
_OLD_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1}
_BANNED = -100.0  # the `logit_bias` that bans a token

_Token = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class ModelDefaults:
    sampling: dict[str, Any] = field(default_factory=dict)  # by the fields of `Sampling`
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    min_tokens: int = 0


class _Rules(BaseModel):
    """The keys that are applied besides the sampling, for single tokens only."""

    suppress_tokens: list[_Token] = []
    bad_words_ids: list[tuple[_Token]] = []
    sequence_bias: list[tuple[tuple[_Token], float]] = []
    stop_strings: list[Annotated[str, Field(min_length=1)]] | str = []
    min_new_tokens: int = Field(0, ge=0)


def model_defaults(spec: GenerativeSpec) -> ModelDefaults:
    """Those of a model that is on disk. Raises LoadError for a setting that cannot be applied."""
    try:
        source = Source.of(spec)
        file, stated = _stated(source) if source.on_disk() else ("", {})
    except LoadError as error:
        logger.warning("The sampling defaults of %s are not used: %s", spec.source, error)
        return ModelDefaults()
    return stated_defaults(stated, spec, f"{file} in {source}")


def stated_defaults(stated: Mapping[str, Any], spec: GenerativeSpec, where: str) -> ModelDefaults:
    """From the keys of a generation_config.json. Raises LoadError likewise."""
    stated = {key: value for key, value in stated.items() if value not in (None, [], "")}
    refused = [key for key, off in NOT_APPLIED.items() if (stated.get(key) or off) != off]
    try:
        rules = _Rules.model_validate(stated)
    except ValidationError as error:
        refused.append(str(error.errors()[0]["loc"][0]))
    if refused:
        raise LoadError(
            f"{where} sets {refused[0]} to {str(stated[refused[0]])[:80]}, which "
            "Fleetserve cannot apply. To serve the model without it, remove the key in a local "
            "copy, and give that as the `source`"
        )
    # As in transformers, an end token is never a bad word.
    ends = ends if isinstance(ends := stated.get("eos_token_id"), list) else [ends]
    banned = [
        *rules.suppress_tokens,
        *(each for (each,) in rules.bad_words_ids if each not in ends),
    ]
    bias = {token: value for (token,), value in rules.sequence_bias}
    stop = rules.stop_strings
    return ModelDefaults(
        # The other kinds' contracts fix their sampling.
        sampling=_sampling(stated, spec) if isinstance(spec, ChatSpec) else {},
        logit_bias=bias | dict.fromkeys(banned, _BANNED),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        min_tokens=rules.min_new_tokens,
    )


def _sampling(stated: Mapping[str, Any], spec: ChatSpec) -> dict[str, Any]:
    defaults = {"temperature": 0} if stated.get("do_sample") is False else {}
    for key in SamplingDefaults.model_fields:
        value = 0 if key == "top_k" and stated.get(key) == -1 else stated.get(key)  # both mean off
        try:
            checked = SamplingDefaults.model_validate({key: value})
        except ValidationError:
            logger.warning("%s has an invalid %s, which is not used: %r", spec.source, key, value)
        else:
            defaults |= checked.model_dump(exclude_none=True)
    return defaults


def settings_to_convert(source: Source) -> dict[str, Any]:
    """For GGUF_KEY."""
    keys = {"do_sample", "eos_token_id", *SamplingDefaults.model_fields, *_Rules.model_fields}
    return {k: v for k, v in _stated(source)[1].items() if k in keys or k in NOT_APPLIED}


def _stated(source: Source) -> tuple[str, Mapping[str, Any]]:
    """The file that has the settings, and those settings by transformers' names."""
    weights = source.weight_files(source.list_files())[0]
    if weights.endswith(".gguf"):
        return weights, _gguf_settings(read_header(source, weights).metadata)
    model = Source(source.fetch())  # an adapter's own file, or else its base model's
    names = model.list_files()
    config = model.read_json("config.json") if "config.json" in names else {}
    if not config or "model_config" in config or {"block_size", "n_embd"} <= config.keys():
        return "", {}  # nanoGPT has none, and OpenLLM's exporter writes wrong ones
    if _GENERATION_CONFIG in names:
        return _GENERATION_CONFIG, model.read_json(_GENERATION_CONFIG)
    return "config.json", {k: v for k, v in config.items() if (k, v) not in _OLD_DEFAULTS.items()}


def _gguf_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    stated = {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}
    for key, value in metadata.items():
        if (name := key.removeprefix(_GGUF_PREFIX)) != key:
            # They are stored as float32, in which 0.95 is 0.949999988.
            rounded = round(value, 6) if isinstance(value, float) else value
            stated[_GGUF_NAMES.get(name, name)] = rounded
    return stated | json.loads(metadata.get(GGUF_KEY, "{}"))
