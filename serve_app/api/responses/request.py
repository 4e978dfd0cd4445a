"""The body of a Responses request, and the conversation that it stands for."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, Conversation
from serve_app.http import messages as chat
from serve_app.http.generation import ANY_OBJECT, SamplingBody, Schema
from serve_app.http.history import History
from serve_app.http.limits import MAX_MESSAGES, MAX_TOOLS, ToolsSized
from serve_app.http.openapi import example

Name = Annotated[str, Field(max_length=127, pattern=r"^[\w.:/-]+$")]

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_ITEM_NEEDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
}
_CLIENT_TOOLS = ("function", "custom", "namespace")


class Part(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _check_is_text(cls, kind: str) -> str:
        if kind not in _TEXT_PARTS:
            raise ValueError(f"'{kind[:40]}' content is not supported: send text only")
        return kind


def _text_of(content: str | list[Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal for part in content)
    return content or ""


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Item(BaseModel):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Part] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "Item":
        if self.type not in _ITEM_NEEDS:
            known = ", ".join(_ITEM_NEEDS)
            raise ValueError(f"'{self.type[:40]}' items are not supported, only {known}")
        if missing := [name for name in _ITEM_NEEDS[self.type] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} item needs '{missing[0]}'")
        return self

    def add_to(self, history: History) -> None:
        call_id, name = self.call_id or "", flat_name(self.namespace, self.name or "")
        match self.type:
            case "message":
                history.add_text(self.role or "user", _text_of(self.content))
            case "reasoning":
                history.add_reasoning(_text_of(self.content or self.summary))
            case "function_call":
                history.add_call(call_id, name, self.arguments or "{}")
            case "custom_tool_call":
                history.add_call(call_id, name, {"input": self.input})
            case _:
                history.add_result(call_id, _text_of(self.output))


class CustomFormat(BaseModel):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


class PlainTool(BaseModel):
    """A type other than `function`, `custom` and `namespace` is a hosted tool, and is left out."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None

    @model_validator(mode="after")
    def _check_name(self) -> "PlainTool":
        if self.type in _CLIENT_TOOLS and self.name is None:
            raise ValueError(f"a {self.type} tool needs 'name'")
        return self


class ResponsesTool(PlainTool):
    tools: list[PlainTool] | None = Field(None, max_length=MAX_TOOLS)
    """Those of a namespace."""


@dataclass(frozen=True)
class FlatTool:
    tool: PlainTool
    namespace: PlainTool | None = None

    @property
    def name(self) -> str:
        return flat_name(self.namespace.name if self.namespace else None, self.tool.name or "")

    def for_chat(self) -> chat.Tool:
        """A custom tool takes free text, which becomes a function's one argument."""
        tool, parameters = self.tool, self.tool.parameters
        texts = [self.namespace.description if self.namespace else None, tool.description]
        if tool.type == "custom":
            parameters = {
                "type": "object",
                "properties": {"input": {"type": "string"}},
                "required": ["input"],
                "additionalProperties": False,
            }
            if tool.format and tool.format.definition:
                texts.append(f"`input` follows this {tool.format.syntax} grammar:")
                texts.append(tool.format.definition)
        description = "\n".join(filter(None, texts)) or None
        function = chat.Function(
            name=self.name, description=description, parameters=parameters, strict=tool.strict
        )
        return chat.Tool(function=function)


class ToolName(BaseModel):
    type: str
    name: str | None = None
    namespace: str | None = None

    def for_chat(self) -> chat.NamedTool:
        if self.type not in ("function", "custom") or self.name is None:
            raise InvalidRequest("must name a function or a custom tool", "tool_choice")
        name = flat_name(self.namespace, self.name)
        return chat.NamedTool(function=chat.FunctionName(name=name))


class ToolChoice(ToolName):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = Field(None, min_length=1)
    """With the type `allowed_tools`."""


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Schema = Field(default_factory=dict, alias="schema")


class TextSettings(BaseModel):
    format: TextFormat | None = None


class Reasoning(BaseModel):
    effort: chat.ReasoningEffort | None = None


class ResponsesBody(SamplingBody):
    model_config = example(input="Hello!", max_output_tokens=32)

    input: str | Annotated[list[Item], Field(max_length=2 * MAX_MESSAGES)] = ""
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = False
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS), ToolsSized] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def flat_tools(self) -> dict[str, FlatTool]:
        """The tools that the client runs, by the name that the model sees."""
        flat = [
            FlatTool(tool, outer if outer.type == "namespace" else None)
            for outer in self.tools or ()
            for tool in (outer.tools or () if outer.type == "namespace" else [outer])
            if tool.type in ("function", "custom")
        ]
        if len(flat) > MAX_TOOLS:
            raise InvalidRequest(f"has {len(flat)} tools, over the limit of {MAX_TOOLS}", "tools")
        if len(by_name := {tool.name: tool for tool in flat}) < len(flat):
            raise InvalidRequest("two tools have the same name", "tools")
        return by_name

    def client_tools(self) -> list[ResponsesTool]:
        return [tool for tool in self.tools or () if tool.type in _CLIENT_TOOLS]

    def conversation(self, tools: dict[str, FlatTool]) -> Conversation:
        self._refuse_state()
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        if not isinstance(self.input, str):
            for item in self.input:
                item.add_to(history)
        elif self.input:
            history.add_text("user", self.input)
        if not (messages := history.finish()):
            raise InvalidRequest("is empty", "input")
        return chat.ConversationBody.model_construct(
            messages=messages,
            tools=[tool.for_chat() for tool in tools.values()],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        ).conversation()

    def constraints(self) -> list[Constraint]:
        wanted = self.text.format if self.text else None
        schemas = {"json_object": ANY_OBJECT, "json_schema": wanted and wanted.schema_}
        schema = schemas.get(wanted.type) if wanted else None
        return [Constraint("json_schema", schema, "text.format"), *super().constraints()]

    def _tool_choice(self) -> Any:
        choice = self.tool_choice
        if not isinstance(choice, ToolChoice):
            return choice
        if choice.type != "allowed_tools" or not choice.tools:
            return choice.for_chat()
        named = [tool.for_chat() for tool in choice.tools]
        allowed = chat.AllowedTools(mode=choice.mode or "auto", tools=named)
        return chat.AllowedToolsChoice(type="allowed_tools", allowed_tools=allowed)

    def _refuse_state(self) -> None:
        extra = self.model_extra or {}
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if extra.get(name):
                raise InvalidRequest(
                    "is not supported, since this server stores nothing. Send the whole history "
                    "as `input`, and wait for the answer",
                    name,
                    "unsupported_parameter",
                )
        include = extra.get("include") if isinstance(extra.get("include"), list) else None
        if extra.get("top_logprobs") or "message.output_text.logprobs" in (include or ()):
            message = "is not supported here; use /v1/chat/completions"
            raise InvalidRequest(message, "top_logprobs", "unsupported_parameter")
