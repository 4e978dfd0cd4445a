"""The turns of a Messages request, their blocks, and its tools."""

import json
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from deployments.errors import InvalidRequest
from serve_app.http import messages as chat
from serve_app.http.history import History
from serve_app.http.image_parts import Piece, SentImage
from serve_app.http.toolbox import Toolbox

# What each type of block needs, and the role that may send it.
_BLOCKS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "text": (("text",), None),
    "image": (("source",), None),
    "thinking": (("thinking",), "assistant"),
    "redacted_thinking": ((), "assistant"),  # only Anthropic can read it
    "tool_use": (("id", "name", "input"), "assistant"),
    "tool_result": (("tool_use_id",), "user"),
    "tool_reference": (("tool_name",), None),
    "tool_addition": (("tool",), None),
    "tool_removal": (("tool",), None),
}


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
            raise chat.unsupported_content(str(block["type"]), "only text as the system prompt")
        return block


def text_of(content: str | list[TextBlock] | None) -> str:
    if isinstance(content, list):
        return "\n".join(block.text for block in content)
    return content or ""


class ImageSource(BaseModel):
    type: str
    data: SentImage | None = None
    """Base64. The file's own content says its format, whatever `media_type` does."""
    url: SentImage | None = None
    """On one of the fleet's `image_hosts`."""

    @model_validator(mode="after")
    def _check_fields(self) -> "ImageSource":
        if not {"base64": self.data, "url": self.url}.get(self.type) or (self.data and self.url):
            raise ValueError(
                "must be of type 'base64' with 'data', or 'url' with 'url'. This server stores no "
                "files"
            )
        if self.data:
            self.data.is_url = False
        return self

    def read(self) -> SentImage:
        return cast(SentImage, self.data or self.url)


class ImageTransformations(BaseModel):
    oversized_image: Literal["downsize"] | None = None
    """A model's processor scales every image to its own sizes."""


class ResultBlock(BaseModel):
    types: ClassVar[Collection[str]] = ("text", "image", "tool_reference")

    type: str
    text: str | None = None
    source: ImageSource | None = None
    transformations: ImageTransformations | None = None
    tool_name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, block: Any) -> Any:
        """First, since other blocks have other fields of these names."""
        kind = block.get("type") if isinstance(block, dict) else None
        if isinstance(kind, str) and kind not in cls.types:
            raise chat.unsupported_content(kind, "'text' or 'image'")
        return block

    @model_validator(mode="after")
    def _check_fields(self) -> "ResultBlock":
        if missing := [name for name in _BLOCKS[self.type][0] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} block needs '{missing[0]}'")
        if self.source and self.type != "image":
            raise ValueError("an image needs a block of its own, of type 'image'")
        return self

    def read(self, tools: Toolbox) -> Piece:
        """A reference loads its tool, unless the client has dropped that since."""
        if self.source:
            return self.source.read()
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

    def add_result_to(self, history: History) -> None:
        if isinstance(self.content, list):
            pieces = [block.read(history.tools) for block in self.content]
        else:
            pieces = [self.content or ""]
        failed = self.is_error or self.status == "failed"
        history.add_result(self.tool_use_id or "", *pieces, failed=failed)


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
        pieces: list[Piece] = [self.content] if isinstance(self.content, str) else []
        added: dict[str, chat.Tool] = {}
        for block in () if isinstance(self.content, str) else self.content:
            if _BLOCKS[block.type][1] not in (None, self.role):
                raise InvalidRequest(f"a {self.role} turn cannot hold {block.type}", "messages")
            if block.type in ResultBlock.types:
                pieces.append(block.read(history.tools))
            elif block.type == "thinking":
                history.add_reasoning(block.thinking or "")
            elif block.type == "tool_use":
                history.add_call(block.id or "", block.name or "", block.input or {})
            elif block.type == "tool_result":
                block.add_result_to(history)
            elif block.tool and block.type == "tool_addition":
                tool = block.tool.resolve(history.tools)
                added[tool.function.name] = tool
            elif block.tool and block.type == "tool_removal":
                history.tools.remove(block.tool.name)
                added.pop(block.tool.name, None)
        is_cleared = self.role == "system" and self.clear_at == "next_user_message"
        if pieces and not (is_cleared and is_before_user):
            history.add_message(self.role, *pieces)
        history.add_tools(added.values())
