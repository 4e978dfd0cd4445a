"""Constrained decoding with llguidance: which tokens may come next."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from deployments.errors import InvalidRequest

_LIMITS = LLParserLimits(verbose_errors=False)  # the verbose form quotes the reply


class Grammar:
    """One reply's position in a grammar. Building it can be slow, and releases the GIL."""

    def __init__(self, vocabulary: LLTokenizer, lark: str) -> None:
        self._vocab_size = vocabulary.vocab_size
        self._matcher = LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
        self.banned()  # the first mask builds most of the lexer

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def banned(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return allowed[: self._vocab_size] == 0

    def forced(self) -> list[int]:
        """The usual tokens for the text that must come next."""
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0]
            raise InvalidRequest(f"the output cannot be constrained: {cause}", code="bad_grammar")
