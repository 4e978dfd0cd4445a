"""What `fleetserve up` prints once it serves."""

import json
from collections.abc import Collection, Mapping

from rich.text import Text

from deployments.protocol.kinds import KINDS
from deployments.protocol.specs import Kind

READY = "Fleetserve is ready."


def render(places: Mapping[str, object], url: str, kinds: Collection[Kind], has_keys: bool) -> Text:
    """With a request to try, for one of the `kinds` that are ready."""
    lines = [f"  {label:11}{place}" for label, place in places.items() if place]
    if kind := next((each for each in KINDS if each in kinds), None):
        route, body = KINDS[kind].example
        key = ' -H "Authorization: Bearer $KEY"' if has_keys else ""
        trust = " --insecure" if url.startswith("https") else ""  # a certificate seldom names it
        data = f"-H 'Content-Type: application/json' -d '{json.dumps(body)}'"
        if KINDS[kind].takes_form:
            data = " ".join(f"-F {name}={value}" for name, value in body.items())
        lines.append(f"\nTry: curl -N{trust} {url}{route}{key} {data}")
    return Text.assemble((f"\n{READY}", "bold"), " Ctrl-C stops it.\n", "\n".join(lines))
