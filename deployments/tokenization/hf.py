"""A Tokenizer over the files that transformers' AutoTokenizer reads."""

import json
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from deployments.engine.interfaces import MARKERS
from deployments.errors import InvalidRequest, LoadError
from deployments.tokenization.saved import saved_or_loaded


class HfTokenizer:
    processor_template: str | None = None  # for images, if `chat_template` shows none

    def __init__(self, tokenizer: Any, eos_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._fast = getattr(tokenizer, "backend_tokenizer", None)
        self._size = len(tokenizer)
        self._encoding = threading.Lock()  # `controls` is a switch on the shared tokenizer
        added = tokenizer.added_tokens_decoder
        special = {i for i, token in added.items() if token.special} | {*tokenizer.all_special_ids}
        self.control_tokens: Mapping[str, int] = {
            tokenizer.convert_ids_to_tokens(i): i for i in special
        }
        self.added_tokens = frozenset({*self.control_tokens, *(t.content for t in added.values())})
        self._hidden = {i for text, i in self.control_tokens.items() if text not in MARKERS}
        self.eos_ids = frozenset({*eos_ids, tokenizer.eos_token_id} - {None})
        self.chat_template = tokenizer.chat_template
        self.response_template = getattr(tokenizer, "response_template", None)
        self.template_tokens = tokenizer.special_tokens_map
        if self._fast:
            self._fast.no_truncation()
            self._fast.no_padding()
            # Its own copy, since the engine thread must never wait behind a long prompt.
            self._fast = type(self._fast).from_str(self._fast.to_str())

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool = False) -> "HfTokenizer":
        load = partial(_load_with_transformers, folder, trust_remote_code)
        tokenizer = load() if trust_remote_code else saved_or_loaded(folder, load)
        loaded = cls(tokenizer, _configured_eos_ids(folder))
        loaded.processor_template = _processor_template(folder)
        return loaded

    def encode(self, text: str, *, add_bos: bool = False, controls: bool = True) -> list[int]:
        with self._encoding:
            return self._tokenizer.encode(
                text, add_special_tokens=add_bos, split_special_tokens=not controls, verbose=False
            )

    def decode(self, ids: Sequence[int], shown: Collection[int] = ()) -> str:
        kept = [i for i in ids if (i not in self._hidden or i in shown) and i < self._size]
        if self._fast:
            return self._fast.decode(kept, skip_special_tokens=False)
        return self._tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> bytes:
        if token >= self._size:  # the logits are often padded beyond the vocabulary
            return b""
        if self._byte_vocabulary and not self._byte_vocabulary.is_special_token(token):
            return self._byte_vocabulary.decode_bytes([token])
        return (self._fast or self._tokenizer).decode([token], skip_special_tokens=False).encode()

    def grammar_vocabulary(self, vocab_size: int, eos_ids: Sequence[int]) -> LLTokenizer:
        try:
            width = max(vocab_size, self._size)
            return LLTokenizer(self._fast.to_str(), width, list(eos_ids))  # type: ignore[union-attr]
        except (AttributeError, ValueError) as error:
            message = "this model's tokenizer does not support constrained output"
            raise InvalidRequest(message, code="bad_grammar") from error

    @cached_property
    def _byte_vocabulary(self) -> LLTokenizer | None:
        """llguidance knows each token's bytes, which `decode` loses when they split a character."""
        try:
            return LLTokenizer(self._fast.to_str(), slices=[]) if self._fast else None
        except ValueError:
            return None


def _load_with_transformers(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        # With `mistral_common` installed, a `tekken.json` selects a class with another API.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:
        raise LoadError(f"cannot load the tokenizer in {folder}: {error}") from error
    # Given a config and no vocabulary, transformers makes up a tokenizer with no words.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LoadError(f"{folder} has no tokenizer.json or other vocabulary file")
    # A multimodal checkpoint may keep its template only where its processor reads it.
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
    return tokenizer


def _processor_template(folder: Path) -> str | None:
    try:
        return json.loads((folder / "chat_template.json").read_bytes()).get("chat_template")
    except FileNotFoundError:
        return None
    except (ValueError, AttributeError) as error:
        raise LoadError(f"chat_template.json in {folder} is damaged: {error}") from error


def _configured_eos_ids(folder: Path) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        if (folder / name).is_file():
            ids = json.loads((folder / name).read_bytes()).get("eos_token_id")
            if ids is not None:
                return ids if isinstance(ids, list) else [ids]
    return []
