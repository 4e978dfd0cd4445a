"""The tools of a Responses request, each as the function that the model sees."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_jsonable_python

from serve_app.api.responses.built_in import BUILT_INS
from serve_app.http import messages as chat
from serve_app.http.limits import MAX_TOOLS, ToolsSized

Name = Annotated[str, Field(max_length=127, pattern=r"^[\w.:/-]+$")]

_NAMED = ("function", "custom", "namespace")
# How the types start of those that OpenAI runs. Codex offers some unasked, so they are left out.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation"),
    *("mcp", "clock", "programmatic_tool_calling"),
)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class CustomFormat(BaseModel):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


class Skill(BaseModel):
    name: str = ""
    description: str = ""
    path: str = ""


class Environment(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str
    skills: list[Skill] | None = None


class PlainTool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    defer_loading: bool | None = None
    """Beside a `tool_search` that the client runs, the model sees it only once it is found."""
    allowed_callers: list[str] | None = None
    execution: Literal["server", "client"] | None = None
    environment: Environment | str | None = None

    @model_validator(mode="after")
    def _check_is_served(self) -> "PlainTool":
        if self.is_hosted:
            return self
        if self.type not in _NAMED and self.type not in BUILT_INS:
            known = ", ".join([*_NAMED, *BUILT_INS])
            raise ValueError(f"'{self.type[:40]}' tools are not supported, only {known}")
        if self.type in _NAMED and self.name is None:
            raise ValueError(f"a {self.type} tool needs 'name'")
        chat.check_callers(self.allowed_callers)
        return self

    @property
    def is_hosted(self) -> bool:
        if self.type == "shell":
            return isinstance(self.environment, Environment) and self.environment.type != "local"
        if self.type in ("tool_search", "video_read"):
            return self.execution != "client"
        return self.type.startswith(_HOSTED)


class ResponsesTool(PlainTool):
    tools: list[PlainTool] | None = Field(None, max_length=MAX_TOOLS)
    """Those of a namespace."""


Tools = Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS), ToolsSized]


class ToolName(BaseModel):
    type: str
    name: str | None = None
    namespace: str | None = None


@dataclass(frozen=True)
class FlatTool:
    tool: PlainTool
    namespace: PlainTool | None = None

    @property
    def name(self) -> str:
        if self.tool.type in BUILT_INS:
            return self.tool.type
        return flat_name(self.namespace.name if self.namespace else None, self.tool.name or "")

    @property
    def call_type(self) -> str:
        return "custom_tool_call" if self.tool.type == "custom" else f"{self.tool.type}_call"

    def for_chat(self) -> chat.Tool:
        tool, parameters, strict = self.tool, self.tool.parameters, self.tool.strict
        texts = [self.namespace.description if self.namespace else None, tool.description]
        if built_in := BUILT_INS.get(tool.type):
            texts = [tool.description or built_in.description, *self._skills()]
            is_fixed = built_in.arguments is not None
            parameters = built_in.parameters if is_fixed else parameters or built_in.parameters
        elif tool.type == "custom":  # its free text becomes a function's one argument
            text = {"type": "string"}
            if (form := tool.format) and form.definition:
                texts += [f"`input` follows this {form.syntax} grammar:", form.definition]
                if form.syntax == "regex":
                    text["pattern"], strict = f"^(?:{form.definition})$", True
            parameters = {
                "type": "object",
                "properties": {"input": text},
                "required": ["input"],
                "additionalProperties": False,
            }
        description = "\n".join(filter(None, texts)) or None
        function = chat.Function(
            name=self.name, description=description, parameters=parameters, strict=strict
        )
        return chat.Tool(function=function)

    def call_fields(self, arguments: str) -> dict[str, Any] | None:
        """What a call's item says of it. None if these arguments make no such item."""
        if built_in := BUILT_INS.get(self.tool.type):
            try:
                given = to_jsonable_python(json.loads(arguments), inf_nan_mode="null")
                return built_in.call_fields(given)
            except ValueError:
                return None
        fields = {"name": self.tool.name}
        if self.namespace:
            fields["namespace"] = self.namespace.name
        if self.tool.type == "function":
            return fields | {"arguments": arguments}
        match list(json.loads(arguments).values()):
            case [str(text)]:  # whatever the model has called it
                return fields | {"input": text}
            case []:
                return fields | {"input": ""}
            case _:
                return None

    def _skills(self) -> list[str]:
        environment = self.tool.environment
        skills = environment.skills if isinstance(environment, Environment) else None
        return [f"Skill {s.name}, in {s.path}/SKILL.md: {s.description}" for s in skills or ()]


def flatten(tools: Iterable[ResponsesTool]) -> list[FlatTool]:
    """Those that the client runs."""
    return [
        FlatTool(tool, outer if outer.type == "namespace" else None)
        for outer in tools
        for tool in (outer.tools or () if outer.type == "namespace" else [outer])
        if not tool.is_hosted and tool.type != "namespace"
    ]
