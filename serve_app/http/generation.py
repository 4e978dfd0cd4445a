"""OpenAI's and vLLM's fields for sampling, stopping and structured output, which dialects share."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Constraint, GenerateRequest, Prompt, Sampling
from serve_app.http import limits, unsupported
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
# llama.cpp's clients ban a token with `false`, which would be read as 0.
Bias = Annotated[
    float, Field(ge=-100, le=100), BeforeValidator(lambda b: -100 if b is False else b)
]

ANY_OBJECT = {"type": "object"}
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "$ref", "anyOf", "oneOf", "allOf"}


class NamedSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    schema_: Schema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_is_no_schema_itself(self) -> "NamedSchema":
        if self.schema_ is None and _SCHEMA_KEYWORDS & (self.model_extra or {}).keys():
            raise ValueError("put the schema under the key 'schema'")
        return self


class ResponseFormat(BaseModel):
    """Chat's `response_format`, and Responses' `text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema")
    """Where Responses and llama.cpp's clients put it."""

    def constraint(self, field: str) -> Constraint:
        nested = self.json_schema.schema_ if self.json_schema else None
        if nested and self.schema_ and nested != self.schema_:
            raise InvalidRequest("has two schemas; send one", field)
        schema = nested or self.schema_
        if self.type == "text":
            if schema:
                raise InvalidRequest("has a schema, so its type must be 'json_schema'", field)
            return Constraint("json_schema", None, field)
        if self.type == "json_object":
            return Constraint("json_schema", schema or ANY_OBJECT, field)
        if self.json_schema is None and self.schema_ is None:
            raise InvalidRequest("needs 'json_schema' or 'schema'", field)
        return Constraint("json_schema", schema or {}, field)


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Regex | None = None
    choice: Choices | None = None


class SamplingBody(Body):
    model_config = ConfigDict(extra="allow")  # so that `refused` can be looked for
    refused: ClassVar[unsupported.Fields] = unsupported.GENERATION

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
        unsupported.refuse(self, self.refused)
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

    def _constraint(self) -> Constraint | None:
        given = [each for each in self.constraints() if each.value is not None]
        if len(given) > 1:
            raise InvalidRequest(f"cannot go with {given[0].field}", given[1].field)
        return given[0] if given else None

    def constraints(self) -> list[Constraint]:
        """One for each field that can hold one. Its value is None if the field was not sent."""
        outputs = self.structured_outputs or StructuredOutputs()
        any_object = ANY_OBJECT if outputs.json_object else None
        return [
            *([self.response_format.constraint("response_format")] if self.response_format else []),
            Constraint("json_schema", outputs.json_, "structured_outputs.json"),
            Constraint("json_schema", any_object, "structured_outputs.json_object"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("json_schema", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
        ]
