"""Constrained decoding with llguidance: which tokens may come next.

llguidance gives each mask a budget of work, and fails the grammar that exceeds it. A grammar that
stays just within that budget, token after token, is failed here, since its batch-mates wait too.
"""

import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from deployments.engine.grammar_sandbox import LIMITS, explain
from deployments.errors import InvalidRequest

_ALLOWANCE_S = 0.025  # of CPU time for each token; an ordinary mask takes about a millisecond
_MOST_EXCESS_S = 1.0


def bad_grammar(cause: str) -> InvalidRequest:
    return InvalidRequest(f"the output cannot be constrained: {cause}", code="bad_grammar")


class Grammar:
    """One reply's position in a grammar. A client's grammar comes from GrammarCompiler."""

    def __init__(self, vocabulary: LLTokenizer, lark: str) -> None:
        """Can be slow, and releases the GIL."""
        self._vocab_size = vocabulary.vocab_size
        self._matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LIMITS)
        self._excess_s = 0.0
        self.banned()  # the first mask builds most of the lexer

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def banned(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return allowed[: self._vocab_size] == 0

    def masks(self, draft: Sequence[int] = ()) -> list[bytes]:
        """A bitmask for the next token, and one after each token of the draft while it fits."""
        started_s = time.thread_time()
        masks = [self._matcher.compute_bitmask()]
        self._check()
        ahead = self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            allowed = masks[-1][token // 8] >> token % 8 & 1
            if not allowed or not ahead.consume_token(token) or ahead.is_stopped():
                break
            masks.append(ahead.compute_bitmask())
        if ahead.is_error():
            raise bad_grammar(explain(ahead.get_error()))
        self._charge(started_s)
        return masks

    def forced(self) -> list[int]:
        """The usual tokens for the text that must come next."""
        started_s = time.thread_time()
        tokens = self._matcher.compute_ff_tokens()
        self._excess_s += time.thread_time() - started_s  # the masks that follow check it
        return tokens

    def accept(self, token: int) -> None:
        started_s = time.thread_time()
        self._matcher.consume_token(token)
        self._check()
        self._excess_s = max(0, self._excess_s - _ALLOWANCE_S)
        self._charge(started_s)

    def _charge(self, started_s: float) -> None:
        self._excess_s += time.thread_time() - started_s
        if self._excess_s > _MOST_EXCESS_S:
            raise bad_grammar("following it takes too long for each token. Simplify it")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise bad_grammar(explain(self._matcher.get_error()))
