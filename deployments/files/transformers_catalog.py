"""What the installed transformers can load, read from its source files.

Importing its model classes would import torch, and add seconds to every plan. A test checks these
answers against the imported library.
"""

import ast
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

Head = Literal["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM"]

# Models are sized in threads, and Python 3.11 raises SystemError when two of them parse at once.
_PARSING = threading.Lock()


def is_known(model_type: str) -> bool:
    return model_type in _table("auto_mappings", "CONFIG_MAPPING_NAMES")


def has_head(model_type: str, head: Head) -> bool:
    return model_type in _table("modeling_auto", f"MODEL_FOR_{head}_MAPPING_NAMES")


@cache
def config_defaults(model_type: str) -> Mapping[str, Any]:
    """The values of the keys that a config.json of this type leaves out."""
    class_name = _table("auto_mappings", "CONFIG_MAPPING_NAMES").get(model_type)
    defaults = {}
    for node in _parse(_model_source(model_type, "configuration")).body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for field in node.body:
                if isinstance(field, ast.AnnAssign) and field.value:
                    with suppress(ValueError):  # not a literal
                        defaults[ast.unparse(field.target)] = ast.literal_eval(field.value)
    return defaults


def modeling_source(model_type: str) -> str:
    """The code of this type's layers. Empty for an unknown type."""
    return _model_source(model_type, "modeling")


def _model_source(model_type: str, prefix: str) -> str:
    if not is_known(model_type):
        return ""
    special = _table("auto_mappings", "SPECIAL_MODEL_TYPE_TO_MODULE_NAME")
    module = special.get(model_type, model_type.replace("-", "_"))
    return "\n".join(path.read_text() for path in (_models() / module).glob(f"{prefix}_*.py"))


@cache
def _table(module: str, name: str) -> Mapping[str, str]:
    """A constant of the form `OrderedDict([(key, value), ...])`."""
    return {
        ast.literal_eval(pair.elts[0]): ast.literal_eval(pair.elts[1])
        for node in _auto_module(module).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
        for pair in ast.walk(node.value)
        if isinstance(pair, ast.Tuple)
    }


@cache
def _auto_module(module: str) -> ast.Module:
    return _parse((_models() / "auto" / f"{module}.py").read_bytes())


def _parse(source: str | bytes) -> ast.Module:
    with _PARSING:
        return ast.parse(source)


def _models() -> Path:
    found = find_spec("transformers")
    assert found and found.origin, "transformers is a dependency"
    return Path(found.origin).with_name("models")
