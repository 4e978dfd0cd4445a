"""Lists what programs can rely on, one fact to a line.

To pin a new release: python -m tests.release.surface > tests/release/vN/surface.txt
"""

import dataclasses
import inspect
import pkgutil

import typer
from pydantic import BaseModel

from serve_app.cli import app
from serve_app.config import FleetConfig, json_schema
from serve_app.ingress import build_api

PYTHON_NAMES = (  # those that the manual or a shipped config shows
    "deployments.LLM",
    *(f"deployments.errors.{name}" for name in ("FleetError", "LoadError", "InvalidRequest")),
    "serve_app.graph.build",
    "serve_app.policy.FleetPolicy",
    "serve_app.http.front.guards",
)


def schema_facts(schema, root, path, seen=()):
    """Each field and choice. A field that may be left out ends in `?`."""
    if "$ref" in schema:
        if schema["$ref"] not in seen:
            target = root
            for key in schema["$ref"].split("/")[1:]:
                target = target[key]
            yield from schema_facts(target, root, path, (*seen, schema["$ref"]))
        return
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_facts(option, root, path, seen)
    for choice in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        yield f"{path} = {choice}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}{'' if name in schema.get('required', ()) else '?'}"
        yield from schema_facts(field, root, f"{path}.{name}", seen)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from schema_facts(schema[key], root, f"{path}[]", seen)


def route_facts():
    document = build_api(FleetConfig(models={})).openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield (name := f"route {method.upper()} {path}")
            for body in route.get("requestBody", {}).get("content", {}).values():
                yield from schema_facts(body["schema"], document, f"{name} body")


def config_facts():
    schema = json_schema()
    args = schema["properties"]["applications"]["items"]["then"]["properties"]["args"]
    return schema_facts(args, schema, "config args")


def command_facts():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        arguments = [each for each in command.params if not each.opts[0].startswith("-")]
        yield from (f"command {name} argument {index}" for index in range(len(arguments)))
        for option in command.params:
            yield from (f"command {name} {flag}" for flag in option.opts if flag.startswith("-"))


def parameter_facts(function, path):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            place = "keyword" if each.kind is each.KEYWORD_ONLY else index
            yield f"{path}({place}: {each.name}){'' if each.default is each.empty else '?'}"


def object_facts(value, path):
    yield path
    if inspect.isfunction(value):
        yield from parameter_facts(value, path)
    if not inspect.isclass(value):
        return
    if issubclass(value, BaseModel):
        yield from (f"{path}.{name}" for name in value.model_fields)
    elif dataclasses.is_dataclass(value):
        yield from parameter_facts(value, path)
    for name, member in inspect.getmembers(value):
        function = getattr(member, "fget", member)
        is_ours = getattr(function, "__module__", "") or ""
        if is_ours.startswith(("deployments", "serve_app")) and callable(function):
            is_plain_init = name == "__init__" and not dataclasses.is_dataclass(value)
            if not name.startswith("_") or is_plain_init:
                yield from object_facts(member, f"{path}.{name}")


def python_facts():
    for name in PYTHON_NAMES:
        yield from object_facts(pkgutil.resolve_name(name), f"python {name}")


def surface():
    return {*route_facts(), *config_facts(), *command_facts(), *python_facts()}


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
