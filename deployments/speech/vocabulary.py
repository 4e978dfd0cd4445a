"""Whisper's tokens: text, then controls and languages, then a timestamp for each 20 ms."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from deployments.errors import InvalidRequest, LoadError
from deployments.scoring.text import read_texts

_MULTILINGUAL_SIZE = 51865  # an English-only model has one token fewer
_UNSPACED = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})
_OTHER_CODES = {"jv": "jw", "iw": "he", "nb": "no", "fil": "tl"}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, generation: Any) -> None:
        """`tokenizer` and the `generation` config are transformers'."""
        backend = tokenizer.backend_tokenizer

        def control(name: str) -> int:
            if (token := backend.token_to_id(f"<|{name}|>")) is None:
                raise LoadError(f"the tokenizer is not Whisper's: it has no <|{name}|>")
            return int(token)

        self.end, self.start = control("endoftext"), control("startoftranscript")
        self.translate, self.transcribe = control("translate"), control("transcribe")
        self.previous, self.no_timestamps = control("startofprev"), control("notimestamps")
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        if size - self.first_timestamp < 1501 or size - self.first_timestamp > 1600:
            raise LoadError(f"the tokenizer is not that of a Whisper with {size} tokens")
        stated = getattr(generation, "is_multilingual", None)
        self.is_multilingual = size >= _MULTILINGUAL_SIZE if stated is None else stated
        tokens = range(self.start + 1, self.translate) if self.is_multilingual else ()
        self.languages = {backend.id_to_token(token)[2:-2]: token for token in tokens}
        self.suppressed = sorted(
            {*(generation.suppress_tokens or ()), *range(self.end + 1, self.first_timestamp)}
        )
        # Without the added tokens, so that a prompt which spells one stays text.
        self._text = Tokenizer(backend.model)
        self._text.pre_tokenizer, self._text.decoder = backend.pre_tokenizer, backend.decoder

    @property
    def codes(self) -> list[str]:
        return list(self.languages) or ["en"]

    def language_code(self, given: str) -> str:
        """From a code, a tag such as `pt-BR`, or an English name."""
        name = given.strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
        if (code := _OTHER_CODES.get(code, code)) not in self.codes:
            raise InvalidRequest(
                f"this model does not know '{given[:40]}'. It has {', '.join(self.codes)}",
                "language",
            )
        return code

    def task_tokens(self, code: str, translate: bool) -> list[int]:
        if not self.is_multilingual:
            return [self.start]
        return [self.start, self.languages[code], self.translate if translate else self.transcribe]

    def prompt_tokens(self, prompt: str, most: int) -> list[int]:
        """Of a longer prompt, the end counts, as in OpenAI's API."""
        if not (prompt := prompt.strip()):
            return []
        [encoding] = read_texts(self._text.encode_batch_fast, [f" {prompt}"], most, "prompt", True)
        kept = [token for token in encoding.ids if token < self.end][-most:]
        return [self.previous, *kept]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._text.decode([token for token in tokens if token < self.end])

    def split_words(self, tokens: Sequence[int], code: str) -> list[tuple[str, int]]:
        """Each word with its count of tokens. Punctuation stays with its word."""
        words: list[tuple[str, int]] = []
        start = 0
        for end in range(1, len(tokens) + 1):
            piece = self.decode(tokens[start:end])
            if piece.endswith("\ufffd") and end < len(tokens):  # within a character
                continue
            is_apart = piece[:1].isspace() or (code in _UNSPACED and _has_letter(piece))
            if words and not (is_apart and _has_letter(words[-1][0])):
                words[-1] = words[-1][0] + piece, words[-1][1] + end - start
            else:
                words.append((piece, end - start))
            start = end
        return words


def language_name(code: str) -> str:
    return str(LANGUAGES.get(code, code))


def _has_letter(text: str) -> bool:
    return any(unicodedata.category(each)[0] in "LN" for each in text)
