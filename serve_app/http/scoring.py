"""The fields that every rerank and score route takes.

vLLM serves `/rerank`, `/v1/rerank`, `/v2/rerank` and `/v1/score` with one set of fields, so its
clients may send them to any.
"""

from collections.abc import Sequence
from typing import Literal

from fastapi import Request
from pydantic import AliasChoices, BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import PairScore, ScoreRequest
from serve_app.http.dialect import model_for
from serve_app.http.limits import Body


class TemplateArguments(BaseModel):
    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))


class ScoringBody(Body):
    model: str | None = None
    instruction: str | None = None
    """For models that take one. Null is the model's default."""
    chat_template_kwargs: TemplateArguments | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation")
    )
    """If false, each score is the margin."""
    raw_scores: bool | None = None
    """If true, each score is the margin."""
    max_tokens_per_doc: int | None = Field(None, ge=0)
    """Lowers the model's limit on a document, unless it is 0."""
    max_tokens_per_query: Literal[0] | None = None
    """A query's limit cannot be set per request."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """A pair that this would cut is refused."""
    truncation_side: Literal["left", "right"] | None = None
    """With `left`, a pair that needs cutting is refused."""

    async def scores(self, request: Request, pairs: list[tuple[str, str]]) -> list[PairScore]:
        instruction = self.instruction
        if self.chat_template_kwargs and self.chat_template_kwargs.instruction is not None:
            instruction = self.chat_template_kwargs.instruction
        call = ScoreRequest(pairs, instruction, self.max_tokens_per_doc or None)
        scores = await model_for(request, "reranker", name=self.model).score(call, self.deadline_ms)
        for index, scored in enumerate(scores):
            if 0 < (self.truncate_prompt_tokens or 0) < scored.tokens:
                raise InvalidRequest(
                    f"pair {index} has {scored.tokens} tokens; cut it with `max_tokens_per_doc`",
                    "truncate_prompt_tokens",
                )
            if self.truncation_side == "left" and scored.truncation():
                message = f"pair {index} can be cut on the right only"
                raise InvalidRequest(message, "truncation_side")
        return scores

    def value(self, scored: PairScore) -> float:
        return scored.margin if self.raw_scores or self.use_activation is False else scored.score


def warnings_of(scores: Sequence[PairScore], *more: str) -> dict[str, list[str]]:
    """A response's `warnings`, if there are any."""
    unread = ["the model takes no instruction, so it was not read"] * scores[0].instruction_unread
    return {"warnings": [*unread, *more]} if unread or more else {}
