"""What the installed transformers can load, without importing it or torch into this process.

A subprocess asks it about all model types at once, and the answers are cached on the machine.
There are two tables. That of the configs needs no torch. That of the modules imports every model's
code, so it is made only for a caller of `module_traits`.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from deployments.errors import LoadError
from deployments.files.artifacts import cached_on_machine

Head = Literal["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM"]
_Table = Literal["configs", "modules"]

_SURVEY = Path(__file__).with_name("transformers_survey.py")
_FILE = "table.json"
_LOCK = threading.Lock()  # models are sized in threads, and one subprocess serves them all


@dataclass(frozen=True)
class ModuleTraits:
    """Of transformers' own modules for one model type."""

    has_replaceable_mixers: bool  # attention goes through its interface, states through its cache
    caches_states: bool  # recurrent layers keep their states in transformers' cache
    runs_sdpa: bool
    has_position_bias: bool
    has_sinks: bool


def is_known(model_type: str) -> bool:
    return model_type in _table("configs")


def has_head(model_type: str, head: Head) -> bool:
    return is_known(model_type) and head in _table("configs")[model_type]["heads"]


def config_defaults(model_type: str) -> Mapping[str, Any]:
    """The fields that this type's config class declares, with their defaults as JSON has them.

    None stays None where the class would derive a value. Fields that it only inherits from
    PreTrainedConfig are left out. Empty for an unknown type.
    """
    return _table("configs")[model_type]["defaults"] if is_known(model_type) else {}


def module_traits(model_type: str) -> ModuleTraits | None:
    """None if transformers has no code for this type."""
    traits = is_known(model_type) and _table("modules").get(model_type)
    return ModuleTraits(**traits) if traits else None


def _table(name: _Table) -> Mapping[str, Any]:
    with _LOCK:
        return _read(name)


@cache
def _read(name: _Table) -> Mapping[str, Any]:
    found = find_spec("transformers")
    assert found and found.origin, "transformers is a dependency"
    identity = [name, version("transformers"), os.path.realpath(found.origin), _SURVEY.read_text()]
    survey = cache(lambda: _survey(name))
    try:
        entry = cached_on_machine(
            "transformers", identity, lambda to: (to / _FILE).write_text(survey())
        )
        return json.loads((entry / _FILE).read_bytes())
    except (OSError, ValueError):  # the cache is read-only, full or damaged
        return json.loads(survey())


def _survey(name: _Table) -> str:
    done = subprocess.run(
        [sys.executable, "-P", _SURVEY, name],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr.strip()[-500:] if done.returncode > 0 else "it was killed"
        raise LoadError(
            "a subprocess could not import the installed transformers. Check the installation "
            f"with `pip check`, and that 1 GiB of memory is free. The cause: {cause}"
        )
    return done.stdout
