"""A tokenizer with no files, which imports no torch."""

from llguidance import LLTokenizer, TokenizerWrapper


class ByteTokenizer:
    """Token n is byte n; 256 ends a reply."""

    eos_ids = frozenset({256})

    def decode(self, ids, shown=()):
        pieces = (self.piece(token) for token in ids if token < 256 or token in shown)
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token):
        return bytes([token]) if token < 256 else b"<eos>"

    def grammar_vocabulary(self, vocab_size, eos_ids):
        return LLTokenizer(TokenizerWrapper(_ByteVocabulary()))


class _ByteVocabulary:
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)
    tokens = (*(bytes([token]) for token in range(256)), b"<eos>")

    def __call__(self, text):
        return list(text)
