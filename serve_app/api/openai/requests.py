"""OpenAI's request bodies, with vLLM's additions, and the engine calls that they stand for."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, field_validator

from deployments.errors import InvalidRequest
from deployments.protocol.messages import GenerateRequest, Prompt
from serve_app.http import limits
from serve_app.http.generation import SamplingBody
from serve_app.http.messages import ConversationBody
from serve_app.http.openapi import example

TokenIds = Annotated[list[int], Field(min_length=1)]
AtMostPrompts = Field(min_length=1, max_length=limits.MAX_PROMPTS)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(SamplingBody):
    n: int | None = Field(1, ge=1, le=limits.MAX_SAMPLES)
    best_of: int | None = None
    """Only equal to `n`."""
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    service_tier: str | None = None
    """`flex` waits for what live requests leave. Any other tier is live."""

    def _calls(self, prompt: Prompt, **settings: Any) -> list[GenerateRequest]:
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("is supported only equal to n", "best_of", "unsupported_parameter")
        return self.call(prompt, **settings).samples(self.n or 1)


class ChatCompletionBody(GenerationBody, ConversationBody):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)

    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)

    def calls(self, prompt: Prompt) -> list[GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        return self._calls(
            prompt,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class CompletionBody(GenerationBody):
    model_config = example(prompt="Once upon a time", max_tokens=16)

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], AtMostPrompts]
        | Annotated[list[TokenIds], AtMostPrompts]
    )
    max_tokens: int | None = Field(
        16, ge=0, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    echo: bool | None = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _count_prompts(cls, prompt: Any) -> Any:
        """Or the error would be about whichever member of the union got furthest."""
        is_long = isinstance(prompt, list) and len(prompt) > limits.MAX_PROMPTS
        if is_long and isinstance(prompt[0], str | list):
            raise ValueError(f"has {len(prompt)} prompts, over the limit of {limits.MAX_PROMPTS}")
        return prompt

    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    def calls(self, prompt: Prompt) -> list[GenerateRequest]:
        return self._calls(
            prompt, max_tokens=self.max_tokens, logprobs=self.logprobs, echo=bool(self.echo)
        )
