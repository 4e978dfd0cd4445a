"""A Tokenizer over a bare SentencePiece `tokenizer.model`, as OpenLLM checkpoints have."""

import re
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from deployments.errors import LoadError
from deployments.tokenization.pieces import PieceTokenizer


class SentencePieceTokenizer(PieceTokenizer):
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise LoadError(f"{path.parent} has no {path.name}")
        try:
            self._model = model = SentencePieceProcessor(model_file=str(path))
        except (RuntimeError, OSError, ValueError) as error:
            raise LoadError(f"{path} is not a SentencePiece model: {error}") from error
        if model.eos_id() < 0:
            raise LoadError(f"{path} has no end-of-sequence token")
        ids = range(model.vocab_size())
        controls = [token for token in ids if model.is_control(token) or model.is_unknown(token)]
        names = sorted(map(model.id_to_piece, controls), key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, names))})")
        super().__init__([self._bytes_of(token) for token in ids], controls)

        # Not from generation_config.json: OpenLLM's exporter writes the wrong id there.
        self.eos_ids = frozenset({model.eos_id()})
        self.chat_template = None
        named = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
        self.template_tokens = {k: model.id_to_piece(i) for k, i in named.items() if i >= 0}

    def encode(self, text: str, *, add_bos: bool = False, controls: bool = True) -> list[int]:
        """These models are trained without a BOS, so `add_bos` adds nothing."""
        ids: list[int] = []
        for index, part in enumerate(self._control_pattern.split(text) if controls else [text]):
            ids += [self.control_tokens[part]] if index % 2 else self._model.encode(part)
        return ids

    def _bytes_of(self, token: int) -> bytes:
        text = self._model.id_to_piece(token)
        if self._model.is_byte(token):
            return bytes.fromhex(text.removeprefix("<0x").removesuffix(">"))
        return text.replace("▁", " ").encode()
