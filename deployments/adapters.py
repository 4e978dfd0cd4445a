"""Presents a PEFT adapter and its base model as one model folder, made of links.

The folder has the base model's files, the adapter's tokenizer and settings in place of the base
model's, and the adapter itself under ADAPTER_FOLDER, where the loader finds it.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from deployments.errors import LoadError
from deployments.source_files import ADAPTER_CONFIG, VOCABULARY_FILES, side_files

ADAPTER_FOLDER = "peft_adapter"
_TOKENIZER_PREFIXES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "spiece")


def linked_folder(adapter: Path, base: Path, identity: str) -> Path:
    """`identity` changes whenever either model's files do."""
    own = set(side_files([path.name for path in adapter.iterdir()]))
    links = {path.name: path for path in base.iterdir()}
    if not own.isdisjoint(VOCABULARY_FILES):  # two tokenizers' files must not be mixed
        prefixes = (*_TOKENIZER_PREFIXES, "chat_template")
        links = {name: path for name, path in links.items() if not name.startswith(prefixes)}
    links |= {name: adapter / name for name in own - {ADAPTER_CONFIG, "config.json"}}
    links[ADAPTER_FOLDER] = adapter
    try:
        folder = cached_assets_path("fleetserve", "adapters", "linked") / identity
        if not folder.is_dir():
            _publish(links, folder)
    except OSError as error:
        raise LoadError(
            f"cannot link {adapter} to its base model: {error}. HF_ASSETS_CACHE moves the cache"
        ) from error
    return folder


def _publish(links: dict[str, Path], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "model")
        partial.mkdir()
        for name, target in links.items():
            (partial / name).symlink_to(target)
        with suppress(OSError):  # another replica was first, with the same links
            partial.rename(folder)
