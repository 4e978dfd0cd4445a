"""Reads `config.yaml`: a plain Ray Serve config whose application `args` describe the fleet."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import yaml
from pydantic import ByteSize, Field, ValidationError, ValidationInfo, field_validator

from deployments.errors import FleetError
from deployments.protocol.settings import Bytes, Settings, refuse_unknown_keys
from deployments.protocol.specs import ALIAS, ALIAS_RULE, ModelSpec
from serve_app.planning.nodes import ClusterSpec
from serve_app.planning.routes import RouteSpec, check_routes

IMPORT_PATH = "serve_app.graph:build"
INGRESS = "ingress"
DEFAULT_KEYS_ENV = "FLEETSERVE_API_KEYS"
FAST_PATH = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",  # a direct port would move on every restart
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 * 2**20),
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.http.front.guards",
}
HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
_IMAGE_HOST = re.compile(
    r"((?P<name>(\*\.)?[\w-]+(\.[\w-]+)*)\.?|\[(?P<ipv6>[\da-f:.]+)\])(:(?P<port>\d+))?", re.ASCII
)
POLICY = {"policy_function": "serve_app.policy:FleetPolicy"}


class ConfigError(FleetError):
    """The config cannot be used. The message names the key and the cause."""


class ClientLimits(Settings):
    """What the holder of a named key may do. A limit that is left out does not apply."""

    models: tuple[str, ...] | None = None
    """The models, aliases, adapters and routes that it may use."""
    max_concurrency: int | None = Field(None, ge=1)
    """Its requests in flight, over all models."""
    tokens_per_minute: int | None = Field(None, ge=1)
    """Tokens read and written for it, over all models."""
    audio_seconds_per_minute: int | None = Field(None, ge=1)
    """Seconds of audio transcribed for it, over all models."""
    store_quota: Bytes | None = None
    """Bytes of files, batches and responses that it may keep, in place of `args.store_quota`."""
    admin: bool = False
    """Whether it sees every model, and every client's status and counts."""
    background: bool = False
    """Whether all its requests wait for what live traffic leaves, as with `service_tier: flex`."""


class FleetConfig(Settings):
    """The `args` of the application."""

    models: dict[str, ModelSpec]
    """The models, by name. The first of a kind is that kind's default."""
    routes: dict[str, RouteSpec] = Field(default_factory=dict)
    """Names that are split among models by weight, and fall back to others."""
    cluster: ClusterSpec | None = None
    """Nodes to plan for, in place of those that run now."""
    cors_origins: tuple[str, ...] = ()
    """Origins whose pages may call the API, or `*`."""
    api_keys_env: str | None = None
    """A variable that must hold API keys. By default, FLEETSERVE_API_KEYS if it is set."""
    api_keys_file: str | None = None
    """A file that must hold API keys, one per line."""
    clients: dict[str, ClientLimits] = Field(default_factory=dict)
    """Limits, by the name of a key."""
    allow_anonymous: bool = False
    """Serve beyond loopback with no API keys."""
    allowed_hosts: tuple[str, ...] = ()
    """Further `Host` names that a fleet without keys answers. `*` stands for any text."""
    image_hosts: tuple[str, ...] = ()
    """Hosts from which image URLs are fetched: `name`, `name:port` or `*.domain`."""
    store: str | None = None
    """A folder, or a `postgresql://` URL with no password. By default, a folder for this fleet."""
    keep_responses_s: float = Field(86_400, ge=0)
    """How long a stored response lasts. 0 stores none."""
    store_quota: Bytes = ByteSize(4 << 30)
    """Bytes of files, batches and responses that each client may keep."""
    dashboard_url: str | None = Field(None, pattern="^https?://")
    """Where browsers reach the Ray dashboard, for the console's link. `fleetserve up` sets it."""
    drain_timeout_s: float = Field(600, ge=0)
    """How long a replica that is being stopped may finish its requests."""
    start_wait_s: float = Field(600, gt=0)
    """How long a request waits for a model that is starting, before it gets 503."""
    deploy_id: str | None = None
    """Any text. Change it to deploy an otherwise equal config again. `fleetserve apply` sets it."""

    @field_validator("routes")
    @classmethod
    def _check_routes(
        cls, routes: dict[str, RouteSpec], info: ValidationInfo
    ) -> dict[str, RouteSpec]:
        if INGRESS in routes:
            raise ValueError(f"the name '{INGRESS}' is taken by the fleet's own deployment")
        if "models" in info.data:  # otherwise they have an error of their own
            check_routes(routes, info.data["models"])
        return routes

    @field_validator("store")
    @classmethod
    def _check_store(cls, store: str | None) -> str | None:
        """No message repeats the value, which may hold a password."""
        if store and is_store_url(store):
            if _has_password(store):
                raise ValueError(
                    "must hold no password, since Ray shows the config to whoever can reach its "
                    "dashboard. Set PGPASSWORD or PGPASSFILE on every node"
                )
        elif store and any(part in store for part in ("://", "password=", "\0")):
            raise ValueError("must be a folder, or a URL that starts with postgresql://")
        return store

    @field_validator("image_hosts")
    @classmethod
    def _check_image_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for entry in hosts:
            split_host(entry)
        return hosts

    @field_validator("models")
    @classmethod
    def _check_names(cls, models: dict[str, ModelSpec]) -> dict[str, ModelSpec]:
        owners = {name: name for name in models}
        for name, spec in models.items():
            if name == INGRESS:
                raise ValueError(f"the name '{INGRESS}' is taken by the fleet's own deployment")
            if not re.fullmatch(r"[A-Za-z0-9][\w.:-]*", name, re.ASCII):
                raise ValueError(f"the name '{name}' may hold only letters, digits and . _ : -")
            named = [("alias", alias) for alias in spec.aliases]
            named += [("adapter", each) for each in _named_adapters(spec.adapters)]
            for what, other in named:
                if not re.fullmatch(ALIAS, other, re.ASCII):
                    raise ValueError(f"the {what} '{other}' of '{name}' {ALIAS_RULE}")
                if other in owners and (owners[other] != name or what == "adapter"):
                    raise ValueError(
                        f"the {what} '{other}' of '{name}' is taken by '{owners[other]}'"
                    )
                owners[other] = name
        return models


def is_store_url(store: str) -> bool:
    return store.startswith(("postgresql://", "postgres://"))


def _has_password(url: str) -> bool:
    """Also one with an unescaped `/`, `?` or `#`. A `user=` in the query may have an `@`."""
    before_user = url.partition("://")[2].partition("user=")[0]
    return "@" in before_user.partition(":")[2] or any(
        key.endswith("password") for key in parse_qs(url.partition("?")[2])
    )


def split_host(entry: str) -> tuple[str, int | None]:
    """The name and the port, if it has one, of an entry of `image_hosts`."""
    found = _IMAGE_HOST.fullmatch(entry.lower())
    if not found or not 0 < int(found["port"] or 1) < 2**16:
        raise ValueError(
            f"'{entry}' must be a host in ASCII, with no scheme or path, as in example.com, "
            "example.com:8443, *.example.com or [::1]"
        )
    return found["name"] or found["ipv6"], int(found["port"]) if found["port"] else None


def parse_args(args: Any) -> FleetConfig:
    try:
        config = FleetConfig.model_validate(args)
    except ValidationError as error:
        raise _explain(error, "args") from None
    _refuse_blanks("args", config, ("api_keys_env", "api_keys_file", "store"))
    for name, limits in config.clients.items():
        _refuse_blanks(f"args.clients.{name}", limits, ClientLimits.model_fields)
    return config


def check_route_folders(config: FleetConfig) -> None:
    """What `parse_args` cannot know without the disk: which adapters are in the folders."""
    try:
        check_routes(config.routes, config.models, reads_folders=True)
    except ValueError as error:
        raise ConfigError(f"args.routes: {error}") from None


def _refuse_blanks(where: str, settings: Settings, keys: Iterable[str]) -> None:
    """A value that was deleted or commented out would switch a protection off."""
    for key in settings.model_fields_set.intersection(keys):
        if getattr(settings, key) in (None, ""):
            raise ConfigError(f"{where}.{key}: has no value. Give it one, or remove the key")


def _explain(error: ValidationError, *outer_keys: str) -> ConfigError:
    problems = []
    for problem in error.errors():
        keys = [*outer_keys, *map(str, problem["loc"])]
        if keys[:2] == ["args", "models"]:
            del keys[3:4]  # pydantic adds the kind, which is not a key in the file
        problems.append(f"{'.'.join(keys)}: {problem['msg'].removeprefix('Value error, ')}")
    return ConfigError("\n".join(problems))


def _check_serve_keys(document: dict[str, Any]) -> None:
    """Ray ignores a misspelt key of its own, and reports other mistakes only once it runs."""
    from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

    try:
        refuse_unknown_keys(document, ServeDeploySchema.model_fields)
        refuse_unknown_keys(document.get("http_options"), HTTPOptionsSchema.model_fields)
        refuse_unknown_keys(fleet_application(document), ServeApplicationSchema.model_fields)
        HTTPOptionsSchema.model_validate(document.get("http_options") or {})
    except ValidationError as error:
        raise _explain(error, "http_options") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, which would silently drop the first model of that name."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise yaml.YAMLError(f"the key '{key.value}' is repeated on line {line}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_document(path: Path) -> dict[str, Any]:
    """The whole Serve config, with the fleet's local paths made absolute."""
    try:
        with path.expanduser().open("rb") as file:  # as bytes, so that YAML reads a BOM or UTF-16
            document = yaml.load(file, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    args = fleet_application(document).get("args")
    _check_serve_keys(document)
    parse_args(args)
    folder = path.expanduser().absolute().parent
    for model in args["models"].values():
        model["source"] = _locate(model["source"], folder)
        if isinstance(adapters := model.get("adapters"), str):
            model["adapters"] = _locate(adapters, folder, is_path=True)
        for name, source in _named_adapters(adapters).items():
            model["adapters"][name] = _locate(source, folder, is_path=source.startswith("."))
    if args.get("api_keys_file"):
        args["api_keys_file"] = _locate(args["api_keys_file"], folder)
    if args.get("store") and not is_store_url(args["store"]):
        args["store"] = str(folder / Path(args["store"]).expanduser())
    check_route_folders(parse_args(args))
    return document


def fleet_application(document: Any) -> Any:
    applications = document.get("applications") if isinstance(document, dict) else None
    for application in applications if isinstance(applications, list) else ():
        if isinstance(application, dict) and application.get("import_path") == IMPORT_PATH:
            return application
    raise ConfigError(f"`applications` needs an entry with `import_path: {IMPORT_PATH}`")


def with_defaults(document: dict[str, Any], port: int | None = None) -> dict[str, Any]:
    """Fill in `http_options`, the fast path and `autoscaling_policy` where they are left out."""
    document = copy.deepcopy(document)
    http = {"host": "127.0.0.1", "port": 8000} | (document.get("http_options") or {})
    document["http_options"] = http | ({} if port is None else {"port": port})
    application = fleet_application(document)
    chosen = _fill_in_env(application, FAST_PATH)
    # The HTTP proxy inherits the controller's variables, and never sees the application's.
    controller = document["controller_options"] = document.get("controller_options") or {}
    _fill_in_env(controller, {name: chosen[name] for name in FAST_PATH})
    application.setdefault("autoscaling_policy", POLICY)
    return document


def _fill_in_env(options: dict[str, Any], defaults: dict[str, str]) -> dict[str, str]:
    runtime_env = options["runtime_env"] = options.get("runtime_env") or {}
    runtime_env["env_vars"] = defaults | (runtime_env.get("env_vars") or {})
    return runtime_env["env_vars"]


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a config file, for editors. It leaves Ray's own keys open."""
    args = FleetConfig.model_json_schema()
    definitions = args.pop("$defs")
    for definition in definitions.values():
        if "kind" in definition.get("properties", ()):
            definition["required"].append("kind")
    application = {
        "if": {"properties": {"import_path": {"const": IMPORT_PATH}}},
        "then": {"properties": {"args": args}, "required": ["args"]},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Fleetserve config",
        "type": "object",
        "properties": {"applications": {"type": "array", "items": application}},
        "required": ["applications"],
        "$defs": definitions,
    }


def _named_adapters(adapters: dict[str, str] | str | None) -> dict[str, str]:
    return adapters if isinstance(adapters, dict) else {}


def _locate(text: str, folder: Path, is_path: bool = False) -> str:
    """Ray's workers have another home and may have another working directory."""
    path = Path(text).expanduser()
    for candidate in (folder / path, path.absolute()):
        if candidate.exists() or path.is_absolute():
            return str(candidate)
    return str(folder / path) if is_path else text
