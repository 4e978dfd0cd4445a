"""OpenAI's messages and tools, which other dialects borrow, and their form for chat templates."""

import re
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator
from pydantic_core import from_json

from deployments.errors import InvalidRequest
from deployments.media.images import refusal
from deployments.protocol.messages import Conversation
from serve_app.http.image_parts import Piece, SentImage, content_of
from serve_app.http.limits import MAX_MESSAGES, MAX_TOOLS, ImageBody, ToolsSized

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Claude Code's, which gateways pass on in any dialect. Its hash changes with each request, so it
# would cost every turn its cached prefix and its replica.
_BILLING_HEADER = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^{_BILLING_HEADER}.*\n*", re.MULTILINE)


def check_callers(callers: list[str] | None) -> list[str] | None:
    if callers and "direct" not in callers:
        raise ValueError("allowed_callers must include 'direct': this server runs no code")
    return callers


def unsupported_content(kind: str, supported: str) -> ValueError:
    return ValueError(f"'{kind[:40]}' content is not supported: send {supported}")


class ImageUrl(BaseModel):
    url: SentImage
    """A data URL, or an http or https URL on one of the fleet's `image_hosts`."""


class ContentPart(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | SentImage | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "ContentPart":
        if self.type not in ("text", "refusal", "image_url"):
            raise unsupported_content(self.type, "'text' or 'image_url'")
        if getattr(self, self.type) is None:
            raise ValueError(f"needs '{self.type}'")
        if self.image_url and self.type != "image_url":
            raise ValueError("an image needs a part of its own, of type 'image_url'")
        return self

    @classmethod
    def of(cls, piece: Piece) -> "ContentPart":
        if isinstance(piece, str):
            return cls.model_construct(type="text", text=piece)
        return cls.model_construct(type="image_url", image_url=piece)

    def read(self) -> Piece:
        value = getattr(self, self.type)
        return value.url if isinstance(value, ImageUrl) else value


def text_only(pieces: Iterable[Piece], place: str) -> str:
    texts = []
    for piece in pieces:
        if not isinstance(piece, str):
            raise refusal(piece.where, f"is in {place}. Send it in a user turn or a tool result")
        texts.append(piece)
    return "\n".join(texts)


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def for_template(self) -> dict[str, Any]:
        """Templates serialise the arguments themselves, so a JSON string would be quoted twice."""
        arguments: Any = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError):  # a model once wrote them, and may see its own mistake
                arguments = from_json(arguments or "{}", allow_inf_nan=False)
        return {"name": self.name, "arguments": arguments}


class CustomCall(BaseModel):
    name: str
    input: str


class PastCall(BaseModel):
    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def for_template(self) -> dict[str, Any]:
        function = self.function
        if function is None:
            if self.custom is None:
                raise InvalidRequest("a tool call needs 'function'", "messages")
            function = FunctionCall(name=self.custom.name, arguments={"input": self.custom.input})
        return {"id": self.id, "type": "function", "function": function.for_template()}


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Another name for `reasoning_content`."""
    tool_calls: list[PastCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    tools: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> "Message":
        if self.audio is not None:
            raise ValueError("'audio' is not supported")
        if self.images:
            raise ValueError("'images' is not supported: put 'image_url' parts in 'content'")
        if self.tools:
            raise ValueError("'tools' is not supported in a message: send them beside 'messages'")
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError(f"a {self.role} message needs 'content'")
        return self

    def for_template(self) -> dict[str, Any] | None:
        """None if it holds nothing for the model."""
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        content: Any = self.content or self.refusal or ""
        if not isinstance(content, str):
            pieces = (part.read() for part in content)
            is_input = role in ("user", "tool")
            content = content_of(pieces) if is_input else text_only(pieces, f"a turn of the {role}")
        is_billed = role == "system" and _BILLING_HEADER in content
        if is_billed and not (content := _BILLING_LINE.sub("", content)):
            return None
        message: dict[str, Any] = {"role": role, "content": content}
        if self.name is not None:
            message["name"] = self.name
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = reasoning
        legacy = [PastCall(function=self.function_call)] if self.function_call else []
        if role == "assistant" and (calls := self.tool_calls or legacy):
            message["tool_calls"] = [call.for_template() for call in calls]
        if role == "tool":
            message["tool_call_id"] = self.tool_call_id or ""
        return message


class Function(BaseModel):
    name: str = Field(max_length=256, pattern=r"^[\w.:/-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1)


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ConversationBody(ImageBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), ToolsSized] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    """Go on with the last message, in place of starting a new one."""
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    """For a model whose template has such a switch. `none` turns thinking off."""

    def conversation(
        self, described: Set[str] = frozenset(), removed: Set[str] = frozenset()
    ) -> Conversation:
        """The messages describe the tools named in `described`, and withdraw those in `removed`."""
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest("cannot go with add_generation_prompt", "continue_final_message")
        choice = self.tool_choice
        if len({tool.function.name for tool in self.tools or ()}) < len(self.tools or ()):
            raise InvalidRequest("two tools have the same name", "tools")
        tools = {tool.function.name: tool for tool in self.tools or () if choice != "none"}
        required = choice == "required" or isinstance(choice, NamedTool)
        if isinstance(choice, NamedTool | AllowedToolsChoice):
            named = [choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools
            names = [tool.function.name for tool in named]
            if unknown := [name for name in names if name not in tools]:
                raise InvalidRequest(f"'{unknown[0]}' is not among the tools", "tool_choice")
            tools = {name: tools[name] for name in names}
            required = isinstance(choice, NamedTool) or choice.allowed_tools.mode == "required"
        if required and not tools:
            raise InvalidRequest("a call is required, but there are no tools", "tool_choice")
        if not (messages := list(filter(None, (each.for_template() for each in self.messages)))):
            raise InvalidRequest("hold no content", "messages")
        declared = {tool.function.name for tool in self.tools or ()}
        return Conversation(
            messages=messages,
            tools=[tool.model_dump(exclude_none=True) for tool in tools.values()],
            # A template explains how to call only if it has a tool to list.
            described_tools=frozenset(described if tools.keys() - described else ()),
            withheld_tools=frozenset((declared | set(removed)) - tools.keys()),
            tool_required=required,
            parallel_tool_calls=not (
                self.parallel_tool_calls is False or isinstance(choice, NamedTool)
            ),
            add_generation_prompt=not (
                self.add_generation_prompt is False or self.continue_final_message
            ),
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning_effort,
        )
