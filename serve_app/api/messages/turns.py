"""The turns of a Messages request, their blocks, and its tools."""

import json
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from deployments.errors import InvalidRequest
from serve_app.http import messages as chat
from serve_app.http.history import History
from serve_app.http.toolbox import Toolbox

# What each type of block needs, and the role that may send it.
_BLOCKS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "text": (("text",), None),
    "thinking": (("thinking",), "assistant"),
    "redacted_thinking": ((), "assistant"),  # only Anthropic can read it
    "tool_use": (("id", "name", "input"), "assistant"),
    "tool_result": (("tool_use_id",), "user"),
    "tool_reference": (("tool_name",), None),
    "tool_addition": (("tool",), None),
    "tool_removal": (("tool",), None),
}


def _not_text(kind: str) -> ValueError:
    return ValueError(f"'{kind[:40]}' content is not supported: send text only")


class AnthropicTool(BaseModel):
    type: str | None = None
    name: str = Field(max_length=256, pattern=r"^[\w.:/-]+$")
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    """The model sees it only after a `tool_reference` or a `tool_addition`."""
    allowed_callers: Annotated[list[str] | None, AfterValidator(chat.check_callers)] = None

    @field_validator("type")
    @classmethod
    def _check_is_custom(cls, kind: str | None) -> str | None:
        if kind not in (None, "custom"):
            raise ValueError(f"'{kind[:40]}' is built into Claude: send a tool with a schema")
        return kind

    def for_chat(self) -> chat.Tool:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples or ())
        texts = [self.description, *(f"Example input: {each}" for each in examples)]
        function = chat.Function(
            name=self.name,
            description="\n".join(filter(None, texts)) or self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )
        return chat.Tool(function=function)


class ChangedTool(BaseModel):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: AnthropicTool | None = None

    def resolve(self, tools: Toolbox) -> chat.Tool:
        if self.definition:
            return self.definition.for_chat()
        if self.name not in tools.known:
            message = f"a tool_addition names '{self.name[:100]}', which is not among the tools"
            raise InvalidRequest(message, "messages")
        return tools.known[self.name]


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _check_is_text(cls, block: Any) -> Any:
        if isinstance(block, dict) and block.get("type", "text") != "text":
            raise _not_text(str(block["type"]))
        return block


def text_of(content: str | list[TextBlock] | None) -> str:
    if isinstance(content, list):
        return "\n".join(block.text for block in content)
    return content or ""


class ResultBlock(BaseModel):
    types: ClassVar[Collection[str]] = ("text", "tool_reference")

    type: str
    text: str | None = None
    tool_name: str | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "ResultBlock":
        if self.type not in self.types:
            raise _not_text(self.type)
        if missing := [name for name in _BLOCKS[self.type][0] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} block needs '{missing[0]}'")
        return self

    def read(self, tools: Toolbox) -> str:
        """A reference loads its tool, unless the client has dropped that since."""
        if self.type == "text" or self.tool_name is None:
            return self.text or ""
        if self.tool_name in tools.known and self.tool_name not in tools.removed:
            return tools.load([tools.known[self.tool_name]])
        return f"The function {self.tool_name} is not available."


class ContentBlock(ResultBlock):
    types = _BLOCKS.keys()

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    tool: ChangedTool | None = None

    def result(self, tools: Toolbox) -> str:
        """Templates have no flag for an error, so it gets a word."""
        mark = "Error: " if self.is_error or self.status == "failed" else ""
        if isinstance(self.content, list):
            return mark + "\n".join(block.read(tools) for block in self.content)
        return mark + (self.content or "")


class TurnConfig(BaseModel):
    effort: chat.ReasoningEffort | None = None


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    @model_validator(mode="after")
    def _check_content(self) -> "Turn":
        if "content" not in self.model_fields_set and not self.output_config:
            raise ValueError(f"a {self.role} turn needs 'content'")
        return self

    def add_to(self, history: History, is_before_user: bool) -> None:
        """A turn's tool results come before its text, as they must in Anthropic's form."""
        texts = [self.content] if isinstance(self.content, str) else []
        added: dict[str, chat.Tool] = {}
        for block in () if isinstance(self.content, str) else self.content:
            if _BLOCKS[block.type][1] not in (None, self.role):
                raise InvalidRequest(f"a {self.role} turn cannot hold {block.type}", "messages")
            if block.type in ("text", "tool_reference"):
                texts.append(block.read(history.tools))
            elif block.type == "thinking":
                history.add_reasoning(block.thinking or "")
            elif block.type == "tool_use":
                history.add_call(block.id or "", block.name or "", block.input or {})
            elif block.type == "tool_result":
                history.add_result(block.tool_use_id or "", block.result(history.tools))
            elif block.tool and block.type == "tool_addition":
                tool = block.tool.resolve(history.tools)
                added[tool.function.name] = tool
            elif block.tool and block.type == "tool_removal":
                history.tools.remove(block.tool.name)
                added.pop(block.tool.name, None)
        is_cleared = self.role == "system" and self.clear_at == "next_user_message"
        if texts and not (is_cleared and is_before_user):
            history.add_text(self.role, "\n".join(texts))
        history.add_tools(added.values())
