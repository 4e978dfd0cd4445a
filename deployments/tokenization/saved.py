"""Keeps a tokenizer as transformers has built it, so that a later start need not import that.

Importing AutoTokenizer takes seconds, and the `tokenizers` package alone takes none. The model's
own tokenizer.json would not do, since transformers changes its rules for some tokenizer classes.
"""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from deployments.files.artifacts import cached_on_machine

_FILES = (
    *("*token*.json", "tekken.json", "*.model", "*.tiktoken", "*vocab*", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")
_RULES, _SETTINGS = "tokenizer.json", "settings.json"
_ATTRIBUTES = ("all_special_ids", "eos_token_id", "special_tokens_map")
_TEMPLATES = ("chat_template", "response_template")


class SavedTokenizer:
    """What HfTokenizer uses of a transformers tokenizer."""

    def __init__(self, folder: Path) -> None:
        vars(self).update(json.loads((folder / _SETTINGS).read_bytes()))
        self.backend_tokenizer = backend = Tokenizer.from_file(str(folder / _RULES))
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.convert_ids_to_tokens = backend.id_to_token

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def encode(
        self, text: str, add_special_tokens: bool, split_special_tokens: bool, verbose: bool
    ) -> list[int]:
        backend = self.backend_tokenizer
        backend.encode_special_tokens = split_special_tokens
        # Unlike `encode`, this releases the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def saved_or_loaded(folder: Path, load: Callable[[], Any]) -> Any:
    """The saved copy of the tokenizer in `folder`; else what `load` gives, which is then saved."""
    load = cache(load)
    try:
        entry = cached_on_machine("tokenizer", _identity(folder), lambda to: _save(load(), to))
    except (OSError, ValueError):  # the cache cannot be written, or `load` has more to say
        return load()
    is_usable = (entry / _RULES).is_file() and not load.cache_info().currsize
    return SavedTokenizer(entry) if is_usable else load()


def _identity(folder: Path) -> object:
    """All that transformers builds a tokenizer from."""
    files = {path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    config = json.loads(file.read_bytes()) if (file := folder / "config.json").is_file() else {}
    settings = [config.get(key) for key in _CONFIG_KEYS]
    return [digests, settings, version("transformers"), version("tokenizers")]


def _save(tokenizer: Any, folder: Path) -> None:
    """Saves nothing of a class that has a way of its own to encode."""
    from transformers import TokenizersBackend

    methods = ("encode", "_encode_plus")
    if all(getattr(type(tokenizer), m, None) is getattr(TokenizersBackend, m) for m in methods):
        settings = {name: getattr(tokenizer, name, None) for name in (*_ATTRIBUTES, *_TEMPLATES)}
        (folder / _SETTINGS).write_text(json.dumps(settings))
        tokenizer.backend_tokenizer.save(str(folder / _RULES), pretty=False)
