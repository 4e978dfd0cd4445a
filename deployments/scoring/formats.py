"""How each family of reranker wants a pair laid out. Every backend uses these.

Only a query or a document is ever cut, from its end, and the pair then says so.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, ClassVar

from deployments.errors import InvalidRequest, LoadError
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import RerankerFamily, RerankerSpec
from deployments.scoring.inputs import EncodedPair
from deployments.scoring.pair_template import DOCUMENT, QUERY
from deployments.scoring.pipeline import ScorePipeline
from deployments.scoring.text import TextEncoder, slices

SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_SEAM_TOKENS = 4  # texts tokenised together can come out a little longer than apart
_MIN_ROOM_TOKENS = 16

Tokens = tuple[list[int], bool]
"""Token ids, and whether their text was cut."""


class PairFormat(ABC):
    family: ClassVar[RerankerFamily]
    markers: ClassVar[tuple[str, ...]] = ()
    document_prefix: ClassVar[str] = ""  # tokenised with the document, and within its limit
    reads_instruction = True

    def __init__(
        self, tokenizer: Any, spec: RerankerSpec, max_length: int, pipeline: ScorePipeline
    ) -> None:
        """`tokenizer` is one from transformers. `max_length` is the model's limit in tokens."""
        self.text = TextEncoder(tokenizer.backend_tokenizer, tokenizer.unk_token_id, self.markers)
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.max_length = max_length
        self.query_max_length = min(spec.query_max_length, max_length)
        self.document_max_length = min(spec.document_max_length, max_length)

    def encoders(self, request: ScoreRequest) -> Iterator[Callable[[], list[EncodedPair]]]:
        """Functions that each tokenise the next slice of the pairs."""
        limit = min(self.document_max_length, request.document_max_length or self.max_length)
        head_of = cache(lambda query: self._head(query, request.instruction))

        def encode(pairs: Sequence[tuple[str, str]]) -> list[EncodedPair]:
            heads = [head_of(query) for query, _ in pairs]
            documents = [self.document_prefix + document for _, document in pairs]
            bodies = self.text.encode_all(documents, limit, "document")
            return [self._pair(*head, *body) for head, body in zip(heads, bodies, strict=True)]

        sizes = (len(query) + len(document) for query, document in request.pairs)
        for part in slices(sizes, self.max_length):
            yield partial(encode, request.pairs[part])

    def encode(self, request: ScoreRequest) -> list[EncodedPair]:
        return [pair for encode in self.encoders(request) for pair in encode()]

    def follow(self, prompt: str) -> bool:
        """Take on what a model's own template makes of QUERY and DOCUMENT, if that can be done."""
        return False

    @abstractmethod
    def _head(self, query: str, instruction: str | None) -> Tokens:
        """The tokens that all of a query's pairs share."""

    @abstractmethod
    def _pair(self, head: list[int], query_cut: bool, body: list[int], cut: bool) -> EncodedPair:
        """The whole pair. `body` is the document, which may have been `cut` already."""


class CrossEncoderFormat(PairFormat):
    """Both texts in the tokenizer's own frame, such as `[CLS] query [SEP] document [SEP]`."""

    family = "cross_encoder"

    def __init__(
        self, tokenizer: Any, spec: RerankerSpec, max_length: int, pipeline: ScorePipeline
    ) -> None:
        super().__init__(tokenizer, spec, max_length, pipeline)
        self.reads_instruction = pipeline.takes_prompts
        self._default_prompt = pipeline.default_prompt
        example = self.text.example_pair()
        query, document = (
            [at for at, owner in enumerate(example.sequence_ids) if owner == n] for n in (0, 1)
        )
        self._before = example.ids[: query[0]]
        self._between = example.ids[query[-1] + 1 : document[0]]
        self._after = example.ids[document[-1] + 1 :]
        self.joins_texts = not self._between
        in_pairs = (tokenizer.unk_token_id, *example.ids)
        self._special_ids: list[int] = sorted(tokenizer.all_special_ids, key=in_pairs.__contains__)
        self._room = max_length - len(self._before + self._between + self._after)
        self._first_segment_extra: int | None = None  # its tokens besides the query's
        if "token_type_ids" in tokenizer.model_input_names and 1 in example.type_ids:
            self._first_segment_extra = example.type_ids.index(1) - len(query)

    def choose_padding(self, configured_id: int | None, vocab_size: int) -> None:
        """A decoder's head reads the last token that is not its config's padding token.

        Where the config has none, `pad_id` becomes a token that ends no pair, for a backend to
        put there: the frame ends each pair, or else a user's text, which has no special token.
        """
        if configured_id is not None and 0 <= configured_id < vocab_size:
            self.pad_id = configured_id
        else:
            ids = (0, 1) if self._after else (*self._special_ids, 0)
            self.pad_id = next(n for n in ids if n < vocab_size and [n] != self._after[-1:])

    @property
    def ends_with_padding(self) -> bool:
        return self._after[-1:] == [self.pad_id]

    def _head(self, query: str, instruction: str | None) -> Tokens:
        is_chosen = self.reads_instruction and instruction is not None
        prompt = instruction if is_chosen else self._default_prompt
        return self.text.encode(f"{prompt}{query}", self.query_max_length, "query")

    def _pair(self, head: list[int], query_cut: bool, body: list[int], cut: bool) -> EncodedPair:
        # The longer text gives way first, as when these models were trained.
        query = head[: max(self._room - len(body), self._room // 2)]
        kept = body[: self._room - len(query)]
        extra = self._first_segment_extra
        if not (ids := self._before + query + self._between + kept + self._after):
            raise InvalidRequest("the query and a document are both empty", "query")
        return EncodedPair(
            ids,
            second_segment=None if extra is None else extra + len(query),
            query_truncated=query_cut or len(query) < len(head),
            document_truncated=cut or len(kept) < len(body),
        )


class YesNoFormat(PairFormat):
    """A chat prompt that the model would answer with `yes` or `no`."""

    default_instruction: str
    # `opening` and `closing` meet `question` at control tokens, so the three tokenise as one would.
    opening: ClassVar[str]
    question: ClassVar[str]
    closing: ClassVar[str]

    def __init__(
        self, tokenizer: Any, spec: RerankerSpec, max_length: int, pipeline: ScorePipeline
    ) -> None:
        super().__init__(tokenizer, spec, max_length, pipeline)
        self.no_id, self.yes_id = pipeline.answer_ids or map(self.text.token_id, ("no", "yes"))
        if max(self.no_id, self.yes_id) >= len(tokenizer):
            raise LoadError("the LogitScore's config.json has a token id outside the vocabulary")
        self.answers: list[str] = tokenizer.convert_ids_to_tokens([self.no_id, self.yes_id])
        self.default_instruction = pipeline.default_prompt or self.default_instruction
        for marker in self.markers:
            if marker in self.opening:
                self.text.token_id(marker)  # a model without it never learnt this template
        self._opening = self.text.markup(self.opening)
        self._closing = self.text.markup(self.closing)

    def _head(self, query: str, instruction: str | None) -> Tokens:
        instruction = self.default_instruction if instruction is None else instruction
        space = self.max_length - len(self._opening) - len(self._closing)
        bare = self.question.format(instruction=instruction, query="")
        room = space - len(self.text.encode(bare, max(space, 0), "instruction")[0]) - _SEAM_TOKENS
        if room < _MIN_ROOM_TOKENS:
            raise InvalidRequest(
                f"the instruction leaves no room for a query and a document in the model's "
                f"{self.max_length} tokens",
                "instruction",
            )
        kept = self.text.clip(query, min(self.query_max_length, self._query_room(room)), "query")
        filled = self.question.format(instruction=instruction, query=kept)
        ids, overflowed = self.text.encode(filled, space, "query")
        return self._opening + ids, overflowed or len(kept) < len(query)

    def _query_room(self, room: int) -> int:
        return room


class Qwen3Format(YesNoFormat):
    family = "qwen3"
    markers = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
    default_instruction = (
        "Given a web search query, retrieve relevant passages that answer the query"
    )
    opening = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>"
    question = "user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
    document_prefix = " "  # the space after the colon is part of the document's first token
    closing = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

    def follow(self, prompt: str) -> bool:
        """Published templates differ in the default instruction, and in the last line breaks."""
        before, after = (self.opening + self.question).split("{instruction}")
        after = f"{after.format(query=QUERY)} {DOCUMENT}"
        closing = re.escape(self.closing.rstrip())
        found = re.fullmatch(
            rf"(?s){re.escape(before)}(.*){re.escape(after)}({closing}\s*)", prompt
        )
        if found:
            self.default_instruction, self._closing = found[1], self.text.markup(found[2])
        return found is not None

    def _query_room(self, room: int) -> int:
        return max(room - self.document_max_length, room // 2)

    def _pair(self, head: list[int], query_cut: bool, body: list[int], cut: bool) -> EncodedPair:
        room = self.max_length - len(head) - len(self._closing)
        ids, cut = head + body[:room] + self._closing, cut or len(body) > room
        return EncodedPair(ids, query_truncated=query_cut, document_truncated=cut)


class KalmFormat(YesNoFormat):
    """The document goes to the encoder, and the question about it to the decoder."""

    family = "kalm"
    markers = ("<bos>", "<start_of_turn>", "<end_of_turn>")
    default_instruction = "Given a query, retrieve documents that answer the query."
    opening = "<bos><start_of_turn>"
    question = f"user\n{SYSTEM}\n\n<Instruct>: {{instruction}}\n<Query>: {{query}}"
    document_prefix = "<Document>: "
    closing = "<end_of_turn>\n<start_of_turn>model\n\n\n\n"

    def _pair(self, head: list[int], query_cut: bool, body: list[int], cut: bool) -> EncodedPair:
        return EncodedPair(
            head + self._closing,
            encoder_ids=body,
            query_truncated=query_cut,
            document_truncated=cut,
        )
