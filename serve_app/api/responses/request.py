"""The body of a Responses request, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Constraint, Conversation, GenerateRequest
from serve_app.api.responses.items import Item, ItemHistory, Reasoning, TextSettings
from serve_app.api.responses.tools import ResponsesTool, ToolName, Tools, flatten
from serve_app.http import messages as chat
from serve_app.http import unsupported
from serve_app.http.generation import SamplingBody
from serve_app.http.limits import MAX_MESSAGES, MAX_TOOLS, ImageBody
from serve_app.http.openapi import example

MAX_ITEMS = 2 * MAX_MESSAGES


class ToolChoice(ToolName):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = Field(None, min_length=1, max_length=MAX_TOOLS)
    """With the type `allowed_tools`."""


class CacheOptions(BaseModel):
    prewarm: bool | None = None
    """Only read the prompt into the cache."""


class ResponsesBody(SamplingBody, ImageBody):
    model_config = example(input="Hello!", max_output_tokens=32)
    refused = unsupported.RESPONSES

    input: str | Annotated[list[Item], Field(max_length=MAX_ITEMS)] = ""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before `input`."""
    store: bool | None = None
    """Null stores the response if that can be done. With true, it is an error if it cannot."""
    background: bool | None = None
    """Answer at once with a queued response, which goes on without this request."""
    service_tier: str | None = None
    """`flex` waits for what live traffic leaves."""
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = False
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: CacheOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def only_warms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)] if self.input else []
        return self.input

    def client_tools(self) -> list[ResponsesTool]:
        return [tool for tool in self.tools or () if not tool.is_hosted]

    def history(self) -> ItemHistory:
        history = ItemHistory(flatten(self.tools or ()))
        if self.instructions:
            history.add_message("system", self.instructions)
        for item in self.items():
            history.add_item(item)
        return history

    def conversation_of(self, history: ItemHistory) -> Conversation:
        if not (messages := history.finish()):
            raise InvalidRequest("is empty", "input")
        choice = self._tool_choice(history)
        settings = [self.reasoning, *(item.reasoning for item in self.items())]
        efforts = [each.effort for each in settings if each and each.effort]
        return chat.ConversationBody.model_construct(
            messages=messages,
            tools=list(history.tools.offered.values()),
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=efforts[-1] if efforts else None,
        ).conversation(history.tools.described, history.tools.removed)

    def call_for(self, conversation: Conversation) -> GenerateRequest:
        return self.call(conversation, 0 if self.only_warms else self.max_output_tokens)

    def constraints(self) -> list[Constraint]:
        settings = [self.text, *(item.text for item in self.items())]
        formats = [each.format for each in settings if each and each.format]
        return [*(each.constraint("text.format") for each in formats[-1:]), *super().constraints()]

    def _tool_choice(self, history: ItemHistory) -> Any:
        choice = self.tool_choice
        if not isinstance(choice, ToolChoice):
            return choice
        chosen = (choice.tools or []) if choice.type == "allowed_tools" else [choice]
        names = list(dict.fromkeys(name for tool in chosen for name in history.names_of(tool)))
        if not names or choice.type == "namespace":
            message = "must name a function or another tool that the client runs"
            raise InvalidRequest(message, "tool_choice")
        history.tools.require(names)
        named = [chat.NamedTool(function=chat.FunctionName(name=name)) for name in names]
        if choice.type != "allowed_tools":
            return named[0]
        allowed = chat.AllowedTools(mode=choice.mode or "auto", tools=named)
        return chat.AllowedToolsChoice(type="allowed_tools", allowed_tools=allowed)
