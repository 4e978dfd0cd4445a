"""One job inside the batching engine: what it asks of the sampler, and what it does with picks."""

import secrets
import time

import numpy as np

from deployments.engine.drafts import NgramLookup
from deployments.engine.outbox import Outbox
from deployments.engine.penalties import Penalties
from deployments.engine.reply import Reply
from deployments.engine.sampler import Pick, Row, draw
from deployments.engine.sequence import Sequence
from deployments.errors import EngineFailure
from deployments.protocol.messages import Delta, TokenLogprob

_MAX_FORCED = 16


class JobState:
    def __init__(self, reply: Reply, vocab_size: int) -> None:
        job = self.job = reply.job
        self.reply = reply
        self.outbox = Outbox()
        tokens = [*job.prompt_ids, *job.resume_ids]
        logits_from = 0 if job.prompt_logprobs else len(tokens) - 1
        self.sequence = Sequence(
            tokens, logits_from, job.prefix_reuse, job.client, job.sequence_input, job.background
        )
        self.started_s = self.first_token_s = 0.0
        self.is_scheduled = True  # until the scheduler has let go of it
        self._lookup = NgramLookup(tokens)
        self._guessed_at: int | None = None  # the length when the lookup last drafted
        self._seed = secrets.randbits(63) if job.sampling.seed is None else job.sampling.seed
        ending = np.array([token for token in reply.ending_ids if token < vocab_size], np.int64)
        self._penalties = Penalties.of(job, ending)
        if job.prompt_logprobs:
            first = TokenLogprob(tokens[0], reply.tokenizer.piece(tokens[0]), None)
            reply.prompt_logprobs.append(first)

    def propose(self, spare_rows: int) -> tuple[list[int], bool]:
        """A draft, and whether it is a guess: the grammar's forced tokens always pay."""
        length, grammar = self.reply.length, self.reply.grammar
        room = self.job.max_tokens - length - 1
        if not self.job.speculation or not length or room <= 0:
            return [], False
        if grammar and (forced := grammar.forced()):
            return forced[: min(room, _MAX_FORCED)], False
        guess = self._lookup.propose()[: min(room, spare_rows)] if spare_rows else []
        return guess, bool(guess)

    def draft(self, spare_rows: int) -> None:
        """Give its sequence a draft for the next step, if there is one."""
        if self.sequence.pending == 1:
            self.sequence.draft, is_guess = self.propose(spare_rows)
            self._guessed_at = self.reply.length if is_guess else None

    def rows(self, first: int, count: int) -> list[Row]:
        """What to do with its `count` rows of the step's logits, which start at row `first`.

        Rows that predict the prompt come first. Then each row assumes one more token of the draft.
        """
        job, sequence, reply = self.job, self.sequence, self.reply
        draft = sequence.unconfirmed
        due = 0 if sequence.pending else 1 + len(draft)
        rows = []
        if count > due:
            known = job.prompt_ids[len(reply.prompt_logprobs) :][: count - due]
            top = job.logprobs or 0
            rows = [Row(first + i, known=token, top=top) for i, token in enumerate(known)]
        if not due or reply.finish_reason:
            return rows
        masks = reply.grammar.masks(draft) if reply.grammar else [None] * due
        for i, mask in enumerate(masks):
            row = Row(first + count - due + i, job.sampling, top=job.logprobs, mask=mask)
            if not row.is_greedy:
                row.draw = draw(self._seed, reply.length + i)
            if self._penalties:
                row.adjustment = self._penalties.at(sequence.tokens, draft[:i])
            rows.append(row)
        return rows

    def accept(self, rows: list[Row], picks: list[Pick]) -> None:
        """Take the picks up to the first that departs from the draft."""
        sequence, reply = self.sequence, self.reply
        for row, pick in zip(rows, picks, strict=True):
            if pick.token < 0:
                raise EngineFailure("the model's logits are not finite; try a wider dtype")
            if row.known is not None:
                reply.prompt_logprobs.append(self._logprob(pick))
                continue
            reply.push(pick.token, None if row.top is None else self._logprob(pick))
            if not sequence.append(pick.token) or reply.finish_reason:
                break
        if self._guessed_at is not None:
            self._lookup.record(accepted=max(0, reply.length - self._guessed_at - 1))
            self._guessed_at = None

    def take_delta(self) -> Delta:
        now_s = time.monotonic()
        self.first_token_s = self.first_token_s or now_s
        times_s = now_s - self.started_s, now_s - self.first_token_s
        return self.reply.take_delta(self.sequence.reused or 0, *times_s)

    def _logprob(self, pick: Pick) -> TokenLogprob:
        piece = self.reply.tokenizer.piece
        top = tuple(TokenLogprob(token, piece(token), value) for token, value in pick.top)
        return TokenLogprob(pick.token, piece(pick.token), pick.logprob, top)
