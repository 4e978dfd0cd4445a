"""`fleetserve chat`: finds a fleet that has the model, or starts one, and talks to it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.errors import FleetError
from serve_app.cli.options import ApiKey, CaFile
from serve_app.cli.terminal import stderr

if TYPE_CHECKING:
    from serve_app.cli.target import Target

_CAN_CHAT = ("chat", "gpt", "action")  # the last two, if they have a chat template


def chat(
    model: Annotated[
        str | None,
        typer.Argument(
            help="Its name in a running fleet, or a hub id or path, which is served for this "
            "chat if no fleet has it. By default the fleet's first chat model."
        ),
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Answer this and what is piped in, then exit.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="The fleet's API. By default one here.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="In each reply.")] = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to a model in the terminal."""
    from serve_app.cli.conversation import Conversation, converse

    question = " ".join(prompt or ())
    if not sys.stdin.isatty():
        piped = sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip()
        if not (question := "\n\n".join(filter(None, (piped, question)))):
            raise FleetError("there is no prompt: give one after the model, or pipe it in")
    settings = {"temperature": temperature, "max_tokens": max_tokens}
    with _fleet_with(model, _candidates(url, ca_file, api_key), may_start=not url) as (fleet, name):
        conversation = Conversation(fleet, settings | {"model": name}, system)
        if question:
            conversation.ask(question)
        else:
            converse(conversation, name)


def _candidates(url: str | None, ca_file: Path | None, api_key: str | None) -> list["Target"]:
    """The fleet at `url`. Without that, the one on the usual port, then this user's others."""
    from serve_app.cli.target import find_target
    from serve_app.local.launch_record import running_launches

    urls = [url] if url else [None, *(launch.url for launch in running_launches())]
    targets = (find_target(each, ca_file, api_key) for each in urls)
    return list({target.url: target for target in targets}.values())


@contextmanager
def _fleet_with(
    model: str | None, candidates: list["Target"], may_start: bool
) -> Iterator[tuple["Target", str]]:
    """A fleet that has the model, and the model's name there."""
    from serve_app.cli.target import NoFleet

    refusals = []
    for fleet in candidates:
        try:
            name = _name_in(fleet, model)
        except FleetError as refusal:
            refusals.append(refusal)
        else:
            yield fleet, name
            return
    answered = [each for each in refusals if not isinstance(each, NoFleet)]
    if may_start and model and (not answered or "/" in model or Path(model).exists()):
        with _own_fleet(model) as fleet:
            yield fleet, _name_in(fleet, None)
    elif answered or not may_start:
        raise (answered or refusals)[0]
    else:
        raise FleetError(f"{refusals[0]}. Run `fleetserve up`, or name a model by hub id or path")


def _name_in(fleet: "Target", model: str | None) -> str:
    from serve_app.cli.target import NoFleet

    try:
        cards = [card for card in fleet.get_json("/v1/models")["data"] if card["kind"] in _CAN_CHAT]
    except (LookupError, TypeError):
        raise NoFleet(f"no fleet answers at {fleet.url}: it lists no kinds of models") from None
    if model is None:
        found = [card for card in cards if card["kind"] == "chat"]
    else:
        found = [card for key in ("id", "root") for card in cards if card.get(key) == model]
    if not found:
        wanted = f"chat model '{model}'" if model else "chat model"
        others = f". It has {', '.join(card['id'] for card in cards[:20])}" if cards else ""
        raise FleetError(f"the fleet at {fleet.url} has no {wanted}{others}")
    return found[0]["id"]


@contextmanager
def _own_fleet(source: str) -> Iterator["Target"]:
    from serve_app.cli.model_arguments import config_in, read_fleet
    from serve_app.cli.target import find_target
    from serve_app.config import fleet_application, parse_args
    from serve_app.local.private_fleet import private_fleet

    if config_in([source]):
        raise FleetError(f"{source} is a config. Serve it with `fleetserve up`, then chat")
    (spec,) = parse_args(fleet_application(read_fleet([source]))["args"]).models.values()
    if spec.kind != "chat":
        raise FleetError(f"{source} is of kind {spec.kind}, which cannot chat")
    with private_fleet(spec, stderr) as (url, api_key):
        yield find_target(url, None, api_key)
