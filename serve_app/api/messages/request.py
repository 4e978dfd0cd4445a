"""The body of a Messages request, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Constraint, Conversation
from serve_app.api.messages.turns import AnthropicTool, TextBlock, Turn, TurnConfig, text_of
from serve_app.http import messages as chat
from serve_app.http import unsupported
from serve_app.http.generation import SamplingBody, Schema
from serve_app.http.history import History
from serve_app.http.limits import MAX_MESSAGES, MAX_TOOLS, ImageBody, StopStrings, ToolsSized
from serve_app.http.openapi import example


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


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class CountTokensBody(ImageBody):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}]) | ConfigDict(
        extra="allow"
    )

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    """If the last is the assistant's text, the reply continues it."""
    system: str | list[TextBlock] | None = None
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS), ToolsSized] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        history, tools = History(), self.tools or []
        can_load = not all(tool.defer_loading for tool in tools)  # one of the others searches
        for tool in tools:
            history.tools.declare(tool.for_chat(), can_load and bool(tool.defer_loading))
        if system := text_of(self.system):
            history.add_message("system", system)
        users = [at for at, turn in enumerate(self.messages) if turn.role == "user"]
        for at, turn in enumerate(self.messages):
            turn.add_to(history, is_before_user=bool(users) and at < users[-1])
        if not (messages := history.finish()):
            raise InvalidRequest("hold no content", "messages")
        last, choice = messages[-1], self.tool_choice or AnthropicToolChoice(type="auto")
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and not last.content and not last.reasoning_content and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        history.tools.require([choice.name])
        return chat.ConversationBody.model_construct(
            messages=messages,
            tools=list(history.tools.offered.values()),
            tool_choice=choice.for_chat(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=is_prefill,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
        ).conversation(history.tools.described, history.tools.removed)

    def _effort(self) -> chat.ReasoningEffort | None:
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
        switch = self.thinking.type if self.thinking else None
        if switch == "disabled":
            return "none"
        return effort or ("medium" if switch == "enabled" else None)


class MessagesBody(SamplingBody, CountTokensBody):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)
    refused = unsupported.MESSAGES

    max_tokens: int = Field(ge=0)
    """Never more than the room left in the context. 0 only reads the prompt into the cache."""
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
