"""Lists the input of a stored response, history included, in the form that OpenAI gives items."""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from deployments.errors import InvalidRequest
from deployments.media.images import SIGNATURES
from serve_app.api.responses.item_ids import Place
from serve_app.store import inputs, responses
from serve_app.store.inputs import InputItem
from serve_app.store.responses import Owner


@dataclass(frozen=True)
class Page:
    after: str | None
    limit: int
    is_descending: bool
    with_images: bool


def list_page(
    connection: Connection, owner: Owner, response_id: str, page: Page
) -> dict[str, Any] | None:
    if not (row := responses.find(connection, owner, response_id)):
        return None
    by_id: dict[str, tuple[dict[str, Any], InputItem]] = {}
    for position, stored in enumerate(inputs.read(connection, row.input, page.with_images)):
        item = {"type": "message", **json.loads(stored.json)}
        item_id = item.get("id")
        if not item_id or item_id in by_id:  # paging needs each to have its own
            prefix = "msg" if item["type"] == "message" else "item"
            item_id = Place(response_id, True, position).item_id(prefix)
        by_id[item_id] = item | {"id": item_id}, stored
    ids = list(reversed(by_id) if page.is_descending else by_id)
    if page.after and page.after not in by_id:
        raise InvalidRequest("is not the id of one of this response's input items", "after")
    start = ids.index(page.after) + 1 if page.after else 0
    shown = ids[start : start + page.limit]
    return {
        "object": "list",
        "data": [_in_full(*by_id[item_id]) for item_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": start + page.limit < len(ids),
    }


def _in_full(item: dict[str, Any], stored: InputItem) -> dict[str, Any]:
    """With the fields that a request may leave out, and a reply has."""
    item = {"status": "completed", **item}
    if item["type"] == "message" and isinstance(item["content"], str):
        kind = "output_text" if item["role"] == "assistant" else "input_text"
        item["content"] = [{"type": kind, "text": item["content"]}]
    if item["type"] == "reasoning":
        item.setdefault("summary", [])
    if item["type"] == "function_call" and isinstance(item["arguments"], dict):
        item["arguments"] = json.dumps(item["arguments"])
    for key in ("content", "summary", "output"):
        if isinstance(item.get(key), list):
            item[key] = [_part_in_full(part, stored) for part in item[key]]
    return item


def _part_in_full(part: dict[str, Any], stored: InputItem) -> dict[str, Any]:
    match part.get("type"):
        case "input_image":
            data = stored.images.get(part["image_url"])
            return part | {"detail": "auto", "image_url": _data_url(data) if data else None}
        case "output_text":
            return {"text": "", "annotations": []} | part
        case "refusal":
            return {"refusal": ""} | part
        case None:  # what a command printed
            return {"stdout": "", "stderr": ""} | part | {"outcome": _outcome(part["outcome"])}
        case _:
            return {"text": ""} | part


def _outcome(outcome: dict[str, Any]) -> dict[str, Any]:
    return {"exit_code": 0} | outcome if outcome["type"] == "exit" else outcome


def _data_url(data: bytes) -> str:
    kinds = (kind for kind, start in SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return f"data:image/{next(kinds).lower()};base64,{base64.b64encode(data).decode()}"
