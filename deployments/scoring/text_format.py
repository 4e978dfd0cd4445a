"""Lays out a text for an embedding model, as sentence-transformers does: prompt, text, frame.

There is no template for a text to break out of, so its control tokens count, as they do in that
library. A text that does not fit is refused, unless the request says which end to cut.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import EmbedRequest
from deployments.scoring.inputs import EncodedText
from deployments.scoring.prompts import Prompts
from deployments.scoring.text import bare_copy, read_texts, slices


class TextFormat:
    def __init__(
        self,
        tokenizer: Any,
        prompts: Prompts,
        pools_prompt: bool,
        limits: Mapping[str | None, int],
        vocab_size: int,
    ) -> None:
        """`tokenizer` is one from transformers.

        `limits` has the most tokens, with the frame and the prompt, for a text of no role (None)
        and for each role that has a limit of its own.
        """
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.max_length, self.longest = limits[None], max(limits.values())
        self.prompts = prompts
        self._pools_prompt = pools_prompt
        self._limits = limits
        self._vocab_size = vocab_size
        self._usual_cut: str = tokenizer.truncation_side
        self._special_ids = frozenset(tokenizer.all_special_ids)
        self._tokenizer = bare_copy(tokenizer.backend_tokenizer, tokenizer.split_special_tokens)
        example = self._tokenizer.encode("a")
        if any(example.type_ids) and "token_type_ids" in tokenizer.model_input_names:
            raise LoadError(
                "tokenizer.json gives a single text several segments (`type_id`), which Fleetserve "
                "cannot apply. Use another model"
            )
        text = [at for at, owner in enumerate(example.sequence_ids) if owner == 0]
        self._before, self._after = example.ids[: text[0]], example.ids[text[-1] + 1 :]

    def encoders(self, request: EmbedRequest) -> Iterator[Callable[[], list[EncodedText]]]:
        """Functions that each tokenise the next slice of the inputs."""
        prompt = self.prompts.choose(request)
        limit = self._limits.get(request.role, self.max_length)
        limit = min(limit, request.max_tokens or limit)
        for part in slices(map(len, request.inputs), limit):
            yield partial(self._encode, request, range(part.start, part.stop), prompt, limit)

    def _cuts_left(self, request: EmbedRequest) -> bool:
        return (self._usual_cut if request.truncate == "auto" else request.truncate) == "left"

    def _encode(
        self, request: EmbedRequest, indexes: range, prompt: str, limit: int
    ) -> list[EncodedText]:
        texts = {at: text for at in indexes if isinstance(text := request.inputs[at], str)}
        bare = [self.prompts.without_prompt(text, prompt) for text in texts.values()]
        encoded = self._encode_texts(bare, prompt, limit, self._cuts_left(request))
        by_index = dict(zip(texts, encoded, strict=True))
        rows = [by_index.get(at) or self._take_ids(request, at, limit) for at in indexes]
        for at, row in zip(indexes, rows, strict=True):
            if row.truncated and not request.truncate:
                raise InvalidRequest(
                    f"text {at} is over the limit of {limit} tokens. Split it, or ask for "
                    "truncation",
                    "input",
                    "context_length_exceeded",
                )
            if len(row.ids) <= row.pooled_from:
                raise InvalidRequest(f"text {at} has no tokens", "input")
        return rows

    def _encode_texts(
        self, texts: Sequence[str], prompt: str, limit: int, cuts_left: bool
    ) -> list[EncodedText]:
        if not texts:
            return []
        prompt_ids = self._read([prompt], limit)[0] if prompt else []
        room = limit - len(self._before) - len(self._after)
        if room <= len(prompt_ids):
            message = f"a limit of {limit} tokens leaves no room for the text"
            raise InvalidRequest(message, "input", "context_length_exceeded")
        pooled_from = 0
        if prompt and not self._pools_prompt:
            alone = [*self._before, *prompt_ids, *self._after]
            pooled_from = len(alone) - (alone[-1] in self._special_ids)

        rows = []
        for text, ids in zip(texts, self._read([prompt + t for t in texts], room), strict=True):
            is_cut = len(ids) > room
            if is_cut and cuts_left:  # the prompt stays
                [tail] = self._read([text], room, from_end=True)
                ids = prompt_ids + tail[len(prompt_ids) - room :]
            ids = self._before + ids[:room] + self._after
            rows.append(EncodedText(ids, pooled_from=pooled_from, truncated=is_cut))
        return rows

    def _read(self, texts: Sequence[str], limit: int, from_end: bool = False) -> list[list[int]]:
        encode = self._tokenizer.encode_batch_fast
        return [each.ids for each in read_texts(encode, texts, limit, "input", from_end)]

    def _take_ids(self, request: EmbedRequest, at: int, limit: int) -> EncodedText:
        """Token ids are the whole input: they get no prompt and no frame."""
        if request.prompt_name is not None:
            raise InvalidRequest("cannot go with token ids", "prompt_name")
        given: Sequence[Any] = request.inputs[at]
        ids = given[-limit:] if self._cuts_left(request) else given[:limit]
        if outside := [token for token in ids if not 0 <= token < self._vocab_size]:
            message = f"token id {outside[0]} is outside the vocabulary of {self._vocab_size}"
            raise InvalidRequest(message, "input")
        return EncodedText(ids, truncated=len(given) > limit)
