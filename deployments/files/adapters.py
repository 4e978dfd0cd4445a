"""Presents a PEFT adapter and its base model as one model folder, made of links.

The folder has the base model's files, the adapter's tokenizer and settings in place of the base
model's, and the adapter itself under ADAPTER_FOLDER, where the loader finds it.
"""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from deployments.errors import LoadError
from deployments.files.folders import model_cache
from deployments.files.in_use import hold
from deployments.files.names import (
    ADAPTER_CONFIG,
    TEMPLATES_FOLDER,
    VOCABULARY_FILES,
    adapter_weights,
    side_files,
)

ADAPTER_FOLDER = "peft_adapter"
_TOKENIZER_PREFIXES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "spiece")


def linked_folder(adapter: Path, base: Path, identity: str) -> Path:
    """`identity` changes whenever either model's files do."""
    names = [path.name for path in adapter.iterdir()]
    own = {*side_files(names), *{TEMPLATES_FOLDER}.intersection(names)}
    links = {path.name: path for path in base.iterdir()}
    if adapter == base:
        links = {name: path for name, path in links.items() if not name.startswith("adapter_")}
    elif ADAPTER_CONFIG in links:
        raise LoadError(
            f"{base}, the base model of {adapter}, has an {ADAPTER_CONFIG} beside its weights. "
            "Merge that adapter into them, or remove it if they have it already"
        )
    if not own.isdisjoint(VOCABULARY_FILES):  # two tokenizers' files must not be mixed
        prefixes = (*_TOKENIZER_PREFIXES, "chat_template", TEMPLATES_FOLDER)
        links = {name: path for name, path in links.items() if not name.startswith(prefixes)}
    # As in peft, the base model's files say what its weights are.
    own -= {ADAPTER_CONFIG, "config.json", *(name for name in own if name.endswith(".index.json"))}
    links |= {name: adapter / name for name in own}
    links[ADAPTER_FOLDER] = adapter
    try:
        folder = model_cache("adapters", "linked") / identity
        if not folder.is_dir():
            _publish(links, folder)
        hold(folder)
    except OSError as error:
        raise LoadError(
            f"cannot link {adapter} to its base model: {error}. HF_ASSETS_CACHE moves the cache"
        ) from error
    return folder


def with_adapter_apart(folder: Path) -> Path:
    """A folder that holds whole weights and an adapter for them, as `linked_folder` presents it."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return folder
    names = sorted(path.name for path in folder.iterdir())
    if not adapter_weights(names):
        raise LoadError(
            f"{folder} has an {ADAPTER_CONFIG} and no adapter_model.safetensors. Remove the config "
            "if the weights have the adapter merged already"
        )
    folder = folder.absolute()
    return linked_folder(folder, folder, hashlib.sha256(f"{folder}{names}".encode()).hexdigest())


def _publish(links: dict[str, Path], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "model")
        partial.mkdir()
        for name, target in links.items():
            (partial / name).symlink_to(target)
        with suppress(OSError):  # another replica was first, with the same links
            partial.rename(folder)
