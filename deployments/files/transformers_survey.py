"""The program that transformers_catalog runs. It prints one table about transformers, as JSON.

It imports nothing of Fleetserve's, so its own text and transformers decide what it prints.
"""

import gc
import inspect
import json
import sys
from contextlib import redirect_stdout
from dataclasses import MISSING, fields
from importlib import import_module
from types import ModuleType
from typing import Any

_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM")


def configs() -> dict[str, Any]:
    """Each model type's heads and config defaults."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # importing it would take longest
    from transformers import CONFIG_MAPPING

    modeling_auto = import_module("transformers.models.auto.modeling_auto")
    types = {head: getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS}
    return {
        name: {"heads": [h for h in _HEADS if name in types[h]], "defaults": _defaults(config)}
        for name, config in CONFIG_MAPPING.items()
    }


def modules() -> dict[str, Any]:
    """The fields of ModuleTraits for each model type that has code."""
    from transformers import CONFIG_MAPPING

    import_module("transformers.modeling_utils")  # a broken torch must fail, not empty the table
    table = {}
    for name, config in CONFIG_MAPPING.items():
        try:
            code = import_module(config.__module__.replace(".configuration_", ".modeling_"))
        except Exception:  # it has no code or needs a further package; loading it would say which
            continue
        table[name] = _traits(config, code)
    return table


def _defaults(config: Any) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    inherited = fields(PreTrainedConfig)
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in fields(config)
        if field not in inherited and (field.default, field.default_factory) != (MISSING, MISSING)
    }


def _traits(config: Any, code: ModuleType) -> dict[str, bool]:
    from transformers import PreTrainedModel

    classes: list[Any] = [x for _, x in inspect.getmembers(code, inspect.isclass)]
    classes = [x for x in classes if x.__module__ == code.__name__]
    models = [x for x in classes if issubclass(x, PreTrainedModel)]
    models = [x for x in models if x.config_class is config] or models
    forwards = [x.forward for x in classes if hasattr(x, "forward")]
    forwards += [code.eager_attention_forward] if hasattr(code, "eager_attention_forward") else []

    shares_attention = any(x.is_backend_compatible() for x in models)
    caches_states = hasattr(code, "causal_conv1d_update")  # each such mixer has a convolution
    has_no_own_attention = caches_states and any(x._can_set_attn_implementation() for x in models)
    runs_sdpa = any(x._supports_sdpa for x in models)
    return {
        "has_replaceable_mixers": shares_attention or has_no_own_attention,
        "caches_states": caches_states,
        "runs_sdpa": runs_sdpa,
        "has_position_bias": any(
            "position_bias" in inspect.signature(forward).parameters for forward in forwards
        ),
        "has_sinks": shares_attention and not runs_sdpa,  # nothing else rules out sdpa alone
    }


if __name__ == "__main__":
    gc.disable()  # imports make little garbage
    with redirect_stdout(sys.stderr):
        answer = {"configs": configs, "modules": modules}[sys.argv[1]]()
    json.dump(answer, sys.stdout)
