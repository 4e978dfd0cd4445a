"""Reads the files that sentence-transformers saves beside a model's weights.

Each key is applied, known to leave results alone, or refused. A test compares the lists here with
the installed library's.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from deployments.errors import LoadError
from deployments.files.adapters import ADAPTER_FOLDER
from deployments.files.names import MODULES_FILE
from deployments.files.packages import installed_version

MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The names that the Transformer module's config has had. The first that is not empty counts."""

# Older files have a flag for each mode. Several modes are concatenated, in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
MODULE_KEYS = {
    "Transformer": (
        *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
        *("max_seq_length", "query_length", "document_length", "do_lower_case"),
        *("model_args", "tokenizer_args", "config_args"),
        *("model_kwargs", "processor_kwargs", "config_kwargs"),
        *("unpad_inputs", "backend", "cache_dir"),  # harmless
    ),
    "Pooling": (
        *("pooling_mode", *POOLING_FLAGS, "include_prompt"),
        *("embedding_dimension", "word_embedding_dimension"),  # harmless
    ),
    "Dense": (
        *("in_features", "out_features", "bias", "activation_function", "use_residual"),
        *("module_input_name", "module_output_name"),
    ),
    "LayerNorm": ("dimension",),
    "Normalize": ("module_input_name", "module_output_name"),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
}
MODEL_KEYS = (
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    "requirements",
    *("__version__", "similarity_fn_name", "keep_in_fp32_modules"),  # harmless
)
_ENTRY_KEYS = ("idx", "name", "path", "type", "kwargs")
_LIBRARIES = ("transformers", "tokenizers", "peft", "torch", "pytorch")  # that compute results here
_NEED_A_CONFIG = ("Pooling", "Dense", "LayerNorm", "LogitScore")


@dataclass(frozen=True)
class Section:
    """A JSON object in a file. Its errors name the file and the key."""

    file: str
    values: Mapping[str, Any]
    prefix: str = ""

    def get(self, key: str, expected: type | tuple[type, ...], default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, expected):
            raise self.refusal(key, "Correct its type")
        return value

    def count(self, key: str) -> int | None:
        value = self.get(key, (int, float))
        if value is not None and not 1 <= value < float("inf"):
            raise self.refusal(key, "Make it a number above 0")
        return value and int(value)

    def section(self, *keys: str) -> "Section":
        """The object under the first of `keys` that is there."""
        key = next((key for key in keys if key in self.values), keys[0])
        return Section(self.file, self.get(key, dict, {}), f"{self.prefix}{key}.")

    def require(self, key: str, *allowed: Any) -> None:
        if self.values.get(key) not in (None, *allowed):
            raise self.refusal(key, f"Use a model that has {json.dumps(allowed[0])} there")

    def refuse_others(self, known: Collection[str], false_is_set: bool = False) -> None:
        for key, value in self.values.items():
            if key not in known and (value or (false_is_set and value is False)):
                raise self.refusal(key, "If the model is right without it, remove it from a copy")

    def refusal(self, key: str, remedy: str) -> LoadError:
        setting = f"{self.prefix}{key}: {json.dumps(self.values.get(key))[:100]}"
        return LoadError(f"{self.file} has `{setting}`, which Fleetserve cannot apply. {remedy}")


@dataclass(frozen=True)
class Module:
    kind: str  # its class in sentence-transformers
    folder: Path
    config: Section


@dataclass(frozen=True)
class SentenceFiles:
    folder: Path
    entries: tuple[Section, ...]  # of modules.json
    model: Section

    @classmethod
    def find(cls, folder: Path) -> "SentenceFiles | None":
        """An adapter that has such files has all its own. They never mix with its base model's."""
        for each in (folder / ADAPTER_FOLDER, folder):
            if (each / MODULES_FILE).is_file():
                listed = _read(each, MODULES_FILE, list)
                if not all(isinstance(entry, dict) for entry in listed):
                    raise LoadError(f"{MODULES_FILE} in {each} does not list modules")
                entries = tuple(Section(MODULES_FILE, entry) for entry in listed)
                return cls(each, entries, read_section(each, MODEL_FILE))
        return None

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(map(_kind, self.entries))

    @property
    def is_cross_encoder(self) -> bool:
        return self.model.get("model_type", str) == "CrossEncoder" or "LogitScore" in self.kinds

    def modules(self) -> list[Module]:
        """Those that act at inference. Raises LoadError for a key that is not known."""
        self.model.refuse_others(MODEL_KEYS)
        _check_versions(self.model.section("requirements"))
        return [self._module(entry) for entry in self.entries if _kind(entry) != "Dropout"]

    def prompts(self) -> dict[str, str]:
        prompts = self.model.section("prompts")
        return {name: prompts.get(name, str, "") for name in prompts.values}

    def default_prompt_name(self, more_names: Collection[str] = ()) -> str | None:
        name: str | None = self.model.get("default_prompt_name", str)
        if name not in (None, *self.prompts(), *more_names):
            raise self.model.refusal("default_prompt_name", "Add that prompt to its `prompts`")
        return name

    def other_modules(self, served: str) -> LoadError:
        return LoadError(
            f"{MODULES_FILE} lists {', '.join(self.kinds) or 'nothing'}, and Fleetserve runs "
            f"{served}. Use a model that is made of those"
        )

    def _module(self, entry: Section) -> Module:
        entry.refuse_others(_ENTRY_KEYS)
        kind, path = _kind(entry), Path(entry.get("path", str, ""))
        if path.is_absolute() or ".." in path.parts or (kind == "Transformer" and path.parts):
            raise entry.refusal("path", "Load the model in sentence-transformers and save it again")
        if kind not in MODULE_KEYS:
            config = Section(str(path), {})
        elif kind == "Transformer":
            configs = [read_section(self.folder, name) for name in TRANSFORMER_FILES]
            config = next((each for each in configs if each.values), configs[0])
        else:
            name = str(path / "config.json")
            config = read_section(self.folder, name, required=kind in _NEED_A_CONFIG)
        config.refuse_others(MODULE_KEYS.get(kind, ()))
        return Module(kind, self.folder / path, config)


def read_section(folder: Path, name: str, required: bool = False) -> Section:
    is_read = required or (folder / name).exists()
    return Section(name, _read(folder, name, dict) if is_read else {})


def _check_versions(requirements: Section) -> None:
    for name in _LIBRARIES:
        wanted = requirements.get(name, (str, dict), "")
        specifier = str(wanted.get("specifier", "")) if isinstance(wanted, dict) else wanted
        version = wanted and installed_version(name.removeprefix("py"))
        with suppress(InvalidSpecifier):  # as sentence-transformers does
            if version and not SpecifierSet(specifier, prereleases=True).contains(version):
                raise requirements.refusal(name, f"Install such a version in place of {version}")


def _kind(entry: Section) -> str:
    """A class from outside the library keeps its whole name: it is the model's own code."""
    kind: str = entry.get("type", str, "")
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _read(folder: Path, name: str, expected: type) -> Any:
    try:
        content = json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {name} in {folder}: {error}") from error
    if not isinstance(content, expected):
        raise LoadError(f"{name} in {folder} does not hold a {expected.__name__}")
    return content
