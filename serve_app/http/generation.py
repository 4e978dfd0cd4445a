"""OpenAI's and vLLM's fields for sampling, stopping and structured output, which dialects share."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, GenerateRequest, Prompt, Sampling
from serve_app.http import limits
from serve_app.http.limits import Body, SchemaSized, Seed, StopString, StopStrings


def _check_not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("must be at least 1, or -1 for all that fit")
    return limit


Schema = Annotated[dict[str, Any], SchemaSized]
Regex = Annotated[str, Field(min_length=1), SchemaSized]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1), SchemaSized]
TokenLimit = Annotated[int, Field(ge=-1), AfterValidator(_check_not_zero)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Bias = Annotated[float, Field(ge=-100, le=100)]

# Parameters of OpenAI, vLLM and llama-server that would change the result, with the values that
# do not. Null is always harmless. Any other unknown field is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "suffix": ("",),
    "echo": (False,),  # on chat
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "truncation_side": ("left",),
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
    "json_schema": "response_format",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}


class NamedSchema(BaseModel):
    schema_: Schema = Field(default_factory=dict, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def schema_or_none(self) -> Schema | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("needs 'json_schema'", "response_format")
        return self.json_schema.schema_


ANY_OBJECT = {"type": "object"}


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Regex | None = None
    choice: Choices | None = None


class SamplingBody(Body):
    model_config = ConfigDict(extra="allow")  # so that UNSUPPORTED can be looked for

    model: str | None = None
    """A model's name or source. By default, the first that suits the route."""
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
    logit_bias: dict[int, Bias] | None = Field(None, max_length=limits.MAX_LOGIT_BIAS)
    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    """No token or string ends the reply before this many tokens."""
    stop_token_ids: list[TokenId] | None = Field(None, max_length=limits.MAX_LOGIT_BIAS)
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    """If false, control tokens stay in the reply's text."""
    add_special_tokens: bool | None = None
    """Null adds BOS, if the model has it, before a bare prompt and not before a chat template."""
    truncate_prompt_tokens: TokenLimit | None = None
    """Keep this many of the prompt's last tokens; -1 is all that fit."""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None

    def call(self, prompt: Prompt, max_tokens: int | None, **settings: Any) -> GenerateRequest:
        """`settings` are further fields of the request."""
        if max_tokens is not None and (self.min_tokens or 0) > max_tokens:
            raise InvalidRequest(f"is over the reply's limit of {max_tokens} tokens", "min_tokens")
        self._refuse_unsupported()
        sampling = self.model_dump(include={f.name for f in fields(Sampling)}, exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        if self.top_p == 0:  # the best token alone
            sampling |= {"top_p": 1.0, "top_k": 1}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return GenerateRequest(
            prompt,
            sampling,
            max_tokens,
            stop=tuple(filter(None, stop)),
            constraint=self._constraint(),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens or 0,
            stop_token_ids=tuple(self.stop_token_ids or ()),
            include_stop_text=bool(self.include_stop_str_in_output),
            skip_special_tokens=self.skip_special_tokens is not False,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            **settings,
        )

    def _refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
                instead = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
                raise InvalidRequest(f"is not supported{instead}", name, "unsupported_parameter")

    def _constraint(self) -> Constraint | None:
        given = [each for each in self.constraints() if each.value is not None]
        if len(given) > 1:
            raise InvalidRequest(f"cannot go with {given[0].field}", given[1].field)
        return given[0] if given else None

    def constraints(self) -> list[Constraint]:
        """One for each field that can hold one. Its value is None if the field was not sent."""
        outputs = self.structured_outputs or StructuredOutputs()
        schema = self.response_format.schema_or_none() if self.response_format else None
        any_object = ANY_OBJECT if outputs.json_object else None
        return [
            Constraint("json_schema", schema, "response_format"),
            Constraint("json_schema", outputs.json_, "structured_outputs.json"),
            Constraint("json_schema", any_object, "structured_outputs.json_object"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("json_schema", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
        ]
