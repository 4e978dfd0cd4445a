"""The items of a Responses request's `input`, and the history that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
    field_validator,
    model_validator,
)

from deployments.errors import InvalidRequest
from serve_app.api.responses.built_in import BUILT_INS
from serve_app.api.responses.tools import (
    FlatTool,
    ResponsesTool,
    ToolName,
    Tools,
    flat_name,
    flatten,
)
from serve_app.http import messages as chat
from serve_app.http.generation import ResponseFormat
from serve_app.http.history import History
from serve_app.http.image_parts import Piece, SentImage
from serve_app.http.limits import MAX_TOOLS

_MAX_VISITS = 2**15
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_ITEM_NEEDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "shell_call": ("call_id", "action"),
    "shell_call_output": ("call_id", "output"),
    "local_shell_call": ("action",),
    "local_shell_call_output": ("output",),
    "apply_patch_call": ("call_id", "operation"),
    "apply_patch_call_output": ("call_id", "status"),
    "tool_search_call": ("arguments",),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
    "configuration_update": (),
    "item_reference": ("id",),
}


def _digest_of(image: SentImage, info: SerializationInfo) -> str:
    """The store keeps an image's file apart, under the digest that the context gives."""
    return (info.context or {}).get(image, "")


InputImage = Annotated[SentImage, PlainSerializer(_digest_of)]


class Part(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: InputImage | None = Field(None, validate_default=True)
    """A data URL, or an http or https URL on one of the fleet's `image_hosts`."""

    @field_validator("type")
    @classmethod
    def _check_type(cls, kind: str) -> str:
        if kind not in (*_TEXT_PARTS, "input_image"):
            raise chat.unsupported_content(kind, "'input_text' or 'input_image'")
        return kind

    @field_validator("image_url")
    @classmethod
    def _check_image(cls, image: SentImage | None, info: ValidationInfo) -> SentImage | None:
        kind = info.data.get("type")
        if kind == "input_image" and not image:
            raise ValueError("is needed. This server has no files for a 'file_id'")
        if kind in _TEXT_PARTS and image:
            raise ValueError("an image needs a part of its own, of type 'input_image'")
        return image

    def read(self) -> Piece:
        return self.image_url or self.text or self.refusal


class Outcome(BaseModel):
    type: Literal["exit", "timeout"]
    exit_code: int = 0


class CommandOutput(BaseModel):
    outcome: Outcome
    stdout: str = ""
    stderr: str = ""

    def read(self) -> str:
        timed_out = self.outcome.type == "timeout"
        ending = "Timed out" if timed_out else f"Exit code: {self.outcome.exit_code}"
        return "\n".join(
            filter(None, [self.stdout, self.stderr and f"stderr: {self.stderr}", ending])
        )


def _pieces_of(content: str | Sequence[Part | CommandOutput] | None) -> list[Piece]:
    if isinstance(content, str):
        return [content] if content else []
    return [part.read() for part in content or ()]


class TextSettings(BaseModel):
    format: ResponseFormat | None = None


class Reasoning(BaseModel):
    effort: chat.ReasoningEffort | None = None


class ToolEntry(BaseModel):
    definition: ResponsesTool | None = None
    reference: ToolName | None = None


class ToolUpdate(BaseModel):
    add: list[ToolEntry] = Field([], max_length=MAX_TOOLS)
    remove: list[ToolName] = Field([], max_length=MAX_TOOLS)
    replace: list[ToolEntry] | None = Field(None, max_length=MAX_TOOLS)


class Item(BaseModel):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    status: str | None = None
    output: str | list[Part] | list[CommandOutput] | None = None
    tools: Tools | ToolUpdate | None = None
    reasoning: Reasoning | None = None
    text: TextSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown(cls, item: Any) -> Any:
        """On any other item than an update, these names are unknown fields."""
        if isinstance(item, dict) and item.get("type") != "configuration_update":
            return item | {"reasoning": None, "text": None}
        return item

    @model_validator(mode="before")
    @classmethod
    def _name_reference(cls, item: Any) -> Any:
        """A reference may leave out its type, as a message may."""
        is_untyped = isinstance(item, dict) and item.get("type") is None
        if is_untyped and "id" in item and not item.keys() & {"role", "content"}:
            return item | {"type": "item_reference"}
        return item

    @model_validator(mode="after")
    def _check_fields(self) -> "Item":
        if self.type not in _ITEM_NEEDS:
            known = ", ".join(_ITEM_NEEDS)
            raise ValueError(f"'{self.type[:40]}' items are not supported, only {known}")
        if missing := [name for name in _ITEM_NEEDS[self.type] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} item needs '{missing[0]}'")
        return self


class ItemHistory(History):
    def __init__(self, declared: Sequence[FlatTool]) -> None:
        super().__init__()
        self.flat_tools = {flat.name: flat for flat in declared}  # by the name that the model sees
        self._search_id = ""  # a hosted search and its output have no `call_id`
        self._visits = 0
        can_load = any(flat.tool.type == "tool_search" for flat in declared)
        for flat in declared:
            self.tools.declare(flat.for_chat(), can_load and bool(flat.tool.defer_loading))

    def add_item(self, item: Item) -> None:
        call_id, name = item.call_id or item.id or "", flat_name(item.namespace, item.name or "")
        match item.type:
            case "message":
                self.add_message(item.role or "user", *_pieces_of(item.content))
            case "reasoning":
                pieces = _pieces_of(item.content or item.summary)
                self.add_reasoning(chat.text_only(pieces, "reasoning"))
            case "function_call":
                self.add_call(call_id, name, item.arguments or "{}")
            case "custom_tool_call":
                self.add_call(call_id, name, {"input": item.input})
            case "shell_call" | "local_shell_call" | "apply_patch_call":
                name = item.type.removesuffix("_call")
                built_in = BUILT_INS[name]
                self.add_call(call_id, name, built_in.as_written(getattr(item, built_in.key)))
            case "tool_search_call":
                self._search_id = call_id
                self.add_call(call_id, "tool_search", item.arguments or "{}")
            case "tool_search_output":
                text = self.tools.load(self._changed(item)) or "No function was found."
                self.add_result(item.call_id or self._search_id, text)
            case "additional_tools" | "configuration_update":
                self.add_tools(self._changed(item))
            case "apply_patch_call_output":
                pieces = _pieces_of(item.output) or [str(item.status)]
                self.add_result(call_id, *pieces, failed=item.status == "failed")
            case _:
                self.add_result(call_id, *_pieces_of(item.output))

    def names_of(self, tool: ToolName) -> list[str]:
        """Of the functions that a reference stands for. A hosted tool has none."""
        if tool.type == "namespace":
            self._visit_all()
            flats = self.flat_tools.values()
            return [f.name for f in flats if f.namespace and f.namespace.name == tool.name]
        if tool.type in ("function", "custom"):
            return [flat_name(tool.namespace, tool.name)] if tool.name else []
        return [tool.type] if tool.type in BUILT_INS and tool.type in self.flat_tools else []

    def _changed(self, item: Item) -> list[chat.Tool]:
        """Removes the tools that the item withdraws, and returns those that it brings."""
        if not isinstance(update := item.tools, ToolUpdate):
            return self._define(update or ())
        entries = update.add if update.replace is None else update.replace
        brought = self._define([entry.definition for entry in entries if entry.definition])
        for name in (n for e in entries if e.reference for n in self.names_of(e.reference)):
            if name not in self.tools.known:
                raise InvalidRequest(f"'{name[:100]}' is not among the tools", "input")
            brought.append(self.tools.known[name])
        withdrawn = {name for tool in update.remove for name in self.names_of(tool)}
        if update.replace is not None:
            self._visit_all()
            withdrawn |= self.tools.known.keys() - {tool.function.name for tool in brought}
        for name in withdrawn:
            self.tools.remove(name)
        return brought

    def _visit_all(self) -> None:
        """A few bytes of the request can stand for every tool."""
        self._visits += len(self.flat_tools)
        if self._visits > _MAX_VISITS:
            message = f"refers to tools more than the limit of {_MAX_VISITS} times"
            raise InvalidRequest(message, "input")

    def _define(self, tools: Sequence[ResponsesTool]) -> list[chat.Tool]:
        flats = flatten(tools)
        self.flat_tools |= {flat.name: flat for flat in flats}
        return [flat.for_chat() for flat in flats]
