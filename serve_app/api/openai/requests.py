"""OpenAI's request bodies, with vLLM's additions, and the engine calls that they stand for."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, GenerateRequest, Prompt, Sampling
from serve_app.http import limits
from serve_app.http.limits import Body, SchemaSized, Seed, StopString, StopStrings
from serve_app.http.messages import ConversationBody
from serve_app.http.openapi import example

Schema = Annotated[dict[str, Any], SchemaSized]
Regex = Annotated[str, Field(min_length=1), SchemaSized]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1), SchemaSized]
TokenIds = Annotated[list[int], Field(min_length=1)]
AtMostPrompts = Field(min_length=1, max_length=limits.MAX_PROMPTS)

# Parameters of OpenAI, vLLM and llama-server that would change the result, with the values that
# do not. Null is always harmless. Any other unknown field is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "suffix": ("",),
    "echo": (False,),  # on chat
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_special_tokens": (),
    "truncate_prompt_tokens": (),
    "include_reasoning": (True,),
    "thinking_token_budget": (),
    "logits_processors": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "chat_template": (),
    "documents": ([],),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    "n_predict": (),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "mirostat": (0,),
}
_INSTEAD = {
    "functions": "tools",
    "function_call": "tool_choice",
    "reasoning_effort": "chat_template_kwargs",
    "json_schema": "response_format",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    schema_: Schema = Field(default_factory=dict, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def schema_or_none(self) -> Schema | None:
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("needs 'json_schema'", "response_format")
        return self.json_schema.schema_


_ANY_OBJECT = {"type": "object"}


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Regex | None = None
    choice: Choices | None = None


class GenerationBody(Body):
    model_config = ConfigDict(extra="allow")  # so that UNSUPPORTED can be looked for

    model: str | None = None
    """A model's name or source. By default, the first that suits the route."""
    n: int | None = Field(1, ge=1, le=limits.MAX_SAMPLES)
    best_of: int | None = None
    """Only equal to `n`."""
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stop: StopString | StopStrings | None = None
    ignore_eos: bool = False
    seed: Seed | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None

    def _calls(self, prompt: Prompt, **settings: Any) -> list[GenerateRequest]:
        self._refuse_unsupported()
        sampling = self.model_dump(include={f.name for f in fields(Sampling)}, exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        if self.top_p == 0:  # the best token alone
            sampling |= {"top_p": 1.0, "top_k": 1}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        request = GenerateRequest(
            prompt,
            sampling,
            stop=tuple(filter(None, stop)),
            constraint=self._constraint(),
            ignore_eos=self.ignore_eos,
            **settings,
        )
        return request.samples(self.n or 1)

    def _refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
                instead = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
                raise InvalidRequest(f"is not supported{instead}", name, "unsupported_parameter")
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("is supported only equal to n", "best_of", "unsupported_parameter")

    def _constraint(self) -> Constraint | None:
        outputs = self.structured_outputs or StructuredOutputs()
        schema = self.response_format.schema_or_none() if self.response_format else None
        any_object = _ANY_OBJECT if outputs.json_object else None
        candidates = [
            Constraint("json_schema", schema, "response_format"),
            Constraint("json_schema", outputs.json_, "structured_outputs.json"),
            Constraint("json_schema", any_object, "structured_outputs.json_object"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("json_schema", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
        ]
        given = [constraint for constraint in candidates if constraint.value is not None]
        if len(given) > 1:
            raise InvalidRequest(f"cannot go with {given[0].field}", given[1].field)
        return given[0] if given else None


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
    max_tokens: int | None = Field(16, ge=0)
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
