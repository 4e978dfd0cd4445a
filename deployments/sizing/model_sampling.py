"""The sampling defaults that a model's maker ships with it."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from deployments.errors import LoadError
from deployments.sizing.tensor_headers import read_header
from deployments.sources import Source
from deployments.specs import ChatSpec, SamplingDefaults, TextSpec

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def model_sampling(spec: TextSpec) -> dict[str, Any]:
    """Those of a chat model that is on disk. The other kinds' contracts fix their defaults."""
    if not isinstance(spec, ChatSpec):
        return {}
    try:
        source = Source.of(spec)
        stated = _stated(source) if source.on_disk() else {}
    except LoadError as error:
        logger.warning("The sampling defaults of %s are not used: %s", spec.source, error)
        return {}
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


def _stated(source: Source) -> Mapping[str, Any]:
    weights = source.weight_files(source.list_files())[0]
    if weights.endswith(".gguf"):
        metadata = read_header(source, weights).metadata
        values = {key: metadata.get(name) for key, name in _GGUF_KEYS.items()}
        # They are stored as float32, in which 0.95 is 0.949999988.
        return {key: round(v, 6) if isinstance(v, float) else v for key, v in values.items()}
    model = Source(source.fetch())  # an adapter's own file, or else its base model's
    return model.read_json(_GENERATION_CONFIG) if _GENERATION_CONFIG in model.list_files() else {}
