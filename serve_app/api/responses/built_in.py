"""The Responses tools that the client runs but OpenAI defines, as functions for any model."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


class _Arguments(BaseModel):
    """An item has no place for another argument, and without it the call might do harm."""

    model_config = ConfigDict(extra="forbid")


class ShellAction(_Arguments):
    commands: list[str] = Field(min_length=1)
    timeout_ms: int | None = None
    max_output_length: int | None = None


class LocalShellAction(_Arguments):
    command: list[str] = Field(min_length=1)
    working_directory: str | None = None
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    user: str | None = None
    type: Literal["exec"] = "exec"


class PatchOperation(_Arguments):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str = Field(min_length=1)
    diff: str | None = None

    @model_validator(mode="after")
    def _check_diff(self) -> "PatchOperation":
        if self.diff is None and self.type != "delete_file":
            raise ValueError(f"{self.type} needs 'diff'")
        return self


@dataclass(frozen=True)
class BuiltIn:
    id_prefix: str
    key: str  # of a call's item, under which its arguments go
    description: str
    parameters: dict[str, Any]
    arguments: type[_Arguments] | None = None  # None: the client gives the schema
    constants: tuple[tuple[str, Any], ...] = ()  # further fields of a call's item

    def call_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises a ValueError if they are not this tool's."""
        if self.arguments:
            arguments = self.arguments.model_validate(arguments).model_dump(exclude_none=True)
        return {self.key: arguments, **dict(self.constants)}

    def as_written(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A past call's arguments, in the schema's order and without what an item adds."""
        if self.arguments is None:
            return arguments
        fields = self.arguments.model_fields.items()
        given = {name: arguments.get(name) for name, _ in fields}
        return {
            name: given[name] for name, field in fields if given[name] not in (None, field.default)
        }


def _object(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


def _field(kind: str, description: str, **keywords: Any) -> dict[str, Any]:
    return {"type": kind, "description": description, **keywords}


_STRINGS: dict[str, Any] = {"items": {"type": "string"}, "minItems": 1}
_TIMEOUT = _field("integer", "The time limit in milliseconds")
_DIFF = (
    "For create_file, the file's lines, each after '+'. For update_file, hunks: a line '@@', then "
    "unchanged lines after ' ', removed lines after '-' and added lines after '+'"
)

BUILT_INS = {
    "shell": BuiltIn(
        "sh",
        "action",
        "Runs shell commands on the user's machine, and returns their output.",
        _object(
            "commands",
            commands=_field("array", "Whole command lines, which run in order", **_STRINGS),
            timeout_ms=_TIMEOUT,
            max_output_length=_field("integer", "The most characters of output to return"),
        ),
        ShellAction,
        (("environment", {"type": "local"}),),
    ),
    "local_shell": BuiltIn(
        "lsh",
        "action",
        "Runs a program on the user's machine, and returns its output.",
        _object(
            "command",
            command=_field("array", "The program, then each of its arguments", **_STRINGS),
            working_directory=_field("string", "The folder in which it runs"),
            timeout_ms=_TIMEOUT,
        ),
        LocalShellAction,
    ),
    "apply_patch": BuiltIn(
        "apc",
        "operation",
        "Creates, updates or deletes one file.",
        _object(
            "type",
            "path",
            type=_field("string", "What to do", enum=["create_file", "update_file", "delete_file"]),
            path=_field("string", "The file's path"),
            diff=_field("string", _DIFF),
        ),
        PatchOperation,
    ),
    "tool_search": BuiltIn(
        "tsc",
        "arguments",
        "Finds further functions, which can then be called.",
        _object("query", query=_field("string", "What the function should do")),
        constants=(("execution", "client"),),
    ),
}
