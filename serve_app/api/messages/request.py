"""The body of a Messages request, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, Conversation
from serve_app.http import messages as chat
from serve_app.http.generation import SamplingBody, Schema
from serve_app.http.history import History
from serve_app.http.limits import MAX_MESSAGES, MAX_TOOLS, Body, StopStrings, ToolsSized
from serve_app.http.openapi import example

# What each type of block needs, and the role that may send it.
_BLOCKS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "text": (("text",), None),
    "thinking": (("thinking",), "assistant"),
    "redacted_thinking": ((), "assistant"),  # only Anthropic can read it
    "tool_use": (("id", "name", "input"), "assistant"),
    "tool_result": (("tool_use_id",), "user"),
}


def _not_text(kind: str) -> ValueError:
    return ValueError(f"'{kind[:40]}' content is not supported: send text only")


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _check_is_text(cls, block: Any) -> Any:
        if isinstance(block, dict) and block.get("type", "text") != "text":
            raise _not_text(str(block["type"]))
        return block


def _text_of(content: str | list[TextBlock] | None) -> str:
    if isinstance(content, list):
        return "\n".join(block.text for block in content)
    return content or ""


class ContentBlock(BaseModel):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[TextBlock] | None = None
    is_error: bool | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "ContentBlock":
        if self.type not in _BLOCKS:
            raise _not_text(self.type)
        if missing := [name for name in _BLOCKS[self.type][0] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} block needs '{missing[0]}'")
        return self


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]

    def add_to(self, history: History) -> None:
        """A turn's tool results come before its text, as they must in Anthropic's form."""
        if isinstance(self.content, str):
            history.add_text(self.role, self.content)
            return
        for block in self.content:
            if _BLOCKS[block.type][1] not in (None, self.role):
                raise InvalidRequest(f"a {self.role} turn cannot hold {block.type}", "messages")
            if block.type == "thinking":
                history.add_reasoning(block.thinking or "")
            elif block.type == "tool_use":
                history.add_call(block.id or "", block.name or "", block.input or {})
            elif block.type == "tool_result":
                mark = "Error: " if block.is_error else ""  # templates have no flag for it
                history.add_result(block.tool_use_id or "", mark + _text_of(block.content))
        if texts := [block.text or "" for block in self.content if block.type == "text"]:
            history.add_text(self.role, "\n".join(texts))


class AnthropicTool(BaseModel):
    type: str | None = None
    name: str = Field(max_length=256, pattern=r"^[\w.:/-]+$")
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @field_validator("type")
    @classmethod
    def _check_is_custom(cls, kind: str | None) -> str | None:
        if kind not in (None, "custom"):
            raise ValueError(f"'{kind[:40]}' is built into Claude: send a tool with a schema")
        return kind

    def for_chat(self) -> chat.Tool:
        fields = self.model_dump(include={"name", "description", "strict"})
        return chat.Tool(function=chat.Function(**fields, parameters=self.input_schema))


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> Any:
        if self.type == "tool":
            return chat.NamedTool(function=chat.FunctionName(name=self.name))
        return "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: chat.ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}])

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    """If the last is the assistant's text, the reply continues it."""
    system: str | list[TextBlock] | None = None
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS), ToolsSized] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mcp_servers: list[Any] | None = Field(None, max_length=0)
    """Not supported: the server calls no tool itself."""

    def conversation(self) -> Conversation:
        history = History()
        if system := _text_of(self.system):
            history.add_text("system", system)
        for turn in self.messages:
            turn.add_to(history)
        if not (messages := history.finish()):
            raise InvalidRequest("hold no content", "messages")
        last, choice = messages[-1], self.tool_choice or AnthropicToolChoice(type="auto")
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and not last.content and not last.reasoning_content and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        return chat.ConversationBody.model_construct(
            messages=messages,
            tools=[tool.for_chat() for tool in self.tools or ()],
            tool_choice=choice.for_chat(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=is_prefill,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
        ).conversation()

    def _effort(self) -> chat.ReasoningEffort | None:
        effort = self.output_config.effort if self.output_config else None
        switch = self.thinking.type if self.thinking else None
        if switch == "disabled":
            return "none"
        return effort or ("medium" if switch == "enabled" else None)


class MessagesBody(SamplingBody, CountTokensBody):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)

    max_tokens: int = Field(ge=1)
    """Never more than the room left in the context."""
    stream: bool | None = False
    stop: StopStrings | None = Field(None, validation_alias=AliasChoices("stop_sequences", "stop"))
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""

    def constraints(self) -> list[Constraint]:
        formats = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        own = [Constraint("json_schema", f.schema_, name) for name, f in formats.items() if f]
        return own + super().constraints()
