"""Writes config.schema.json, and from it the tables of configuration.md.

Run `python docs/make_reference.py` after changing a config key or its docstring.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serve_app.autoscaling.demand import Timing
from serve_app.config import json_schema

Node = dict[str, Any]

DOCS = Path(__file__).parent
MARK = "<!-- make_reference.py writes all that follows. -->\n"
_HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"


class Reference:
    def __init__(self, schema: Node) -> None:
        self._definitions = schema["$defs"]
        self._args = schema["properties"]["applications"]["items"]["then"]["properties"]["args"]

    def __str__(self) -> str:
        kinds = self._args["properties"]["models"]["additionalProperties"]["oneOf"]
        specs = {s["properties"]["kind"]["const"]: s for s in map(self._resolve, kinds)}
        kinds_by_row = defaultdict(list)
        for kind, spec in specs.items():
            for row in self._rows(spec):
                kinds_by_row[row].append(kind)
        tables = defaultdict(str)
        tables["The fleet: `args`"] = "".join(self._rows(self._args))
        tables["Every model"] = f"| `kind` | required | {_either(specs)} |\n"
        for row, owners in kinds_by_row.items():
            heading = f"Kind {_either(owners)}" if len(owners) < len(specs) else "Every model"
            tables[heading] += row
        tables["The autoscaling policy: `policy_kwargs`"] = "".join(
            self._rows(Timing.model_json_schema())
        )
        return "".join(f"\n## {heading}\n\n{_HEAD}{rows}" for heading, rows in tables.items())

    def _rows(self, block: Node, prefix: str = "") -> Iterator[str]:
        """One for each key, followed by those of the keys inside it."""
        for key, field in block["properties"].items():
            if key == "kind":
                continue
            value = self._resolve(field)
            meaning = " ".join((field.get("description") or value["description"]).split())
            if choices := value.get("enum") or value.get("items", {}).get("enum"):
                meaning = f"{_either(choices)}. {meaning}"
            default = "required" if key in block.get("required", ()) else _default(field)
            yield f"| `{prefix}{key}` | {default} | {meaning} |\n"
            inside = {
                "": value,
                ".NAME": value.get("additionalProperties"),
                "[]": value.get("items"),
            }
            for step, node in inside.items():
                if isinstance(node, dict) and "properties" in (inner := self._resolve(node)):
                    yield from self._rows(inner, f"{prefix}{key}{step}.")

    def _resolve(self, node: Node) -> Node:
        """The definition of a value, or of the first of its forms."""
        node = node.get("anyOf", [node])[0]
        return self._definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node


def _either(choices: Any) -> str:
    *others, last = (f"`{choice}`" for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def _default(field: Node) -> str:
    """Blank unless it is one short value. The key's meaning then describes it."""
    default = field.get("default")
    if isinstance(default, bool | int | float):
        return f"`{json.dumps(default)}`"
    return f"`{default}`" if isinstance(default, str) and default.isidentifier() else ""


def current_files() -> dict[Path, str]:
    schema, page = json_schema(), DOCS / "configuration.md"
    return {
        DOCS / "config.schema.json": json.dumps(schema, indent=2) + "\n",
        page: page.read_text().partition(MARK)[0] + MARK + str(Reference(schema)),
    }


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
