"""Puts stored items in the place of `previous_response_id` and of each `item_reference`."""

import base64
import json
from collections.abc import Iterable

from fastapi import HTTPException
from sqlalchemy import Connection

from deployments.errors import InvalidRequest, TooLarge
from serve_app.api.responses.item_ids import Place
from serve_app.api.responses.items import Item
from serve_app.api.responses.request import MAX_ITEMS, ResponsesBody
from serve_app.http.image_parts import SentImage
from serve_app.http.limits import MAX_BODY_BYTES, MAX_IMAGES_BYTES
from serve_app.routing.clients import current_caller
from serve_app.store import inputs, responses
from serve_app.store.inputs import InputItem
from serve_app.store.responses import Owner
from serve_app.store.store import Store

WHY_MISSING = "It has expired, was deleted, is another client's, or its reply said `store: false`"
_MAX_READ_BYTES = 2 * (MAX_BODY_BYTES + MAX_IMAGES_BYTES)  # one reference may read a whole input


def owner_in(store: Store) -> Owner:
    return Owner(current_caller().client.name, store.config.keep_responses_s)


async def with_history(body: ResponsesBody, store: Store) -> ResponsesBody:
    """The same request, with all of its input. One that refers to nothing needs no store."""
    if body.previous_response_id or any(item.type == "item_reference" for item in body.items()):
        items = await store.read(_recall, owner_in(store), body)
        return body.model_copy(update={"input": items})
    return body


def _recall(connection: Connection, owner: Owner, body: ResponsesBody) -> list[Item]:
    reader = _Reader(connection, owner)
    items = reader.conversation(body.previous_response_id) if body.previous_response_id else []
    for index, item in enumerate(body.items()):
        is_reference = item.type == "item_reference"
        items.append(reader.item(item.id or "", f"input.{index}") if is_reference else item)
    if len(items) > MAX_ITEMS:
        raise InvalidRequest(f"with its history, is over the limit of {MAX_ITEMS} items", "input")
    return items


class _Reader:
    """A few bytes of a request can stand for much, so it is held to the limits of a body."""

    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._connection, self._owner = connection, owner
        self._lists: dict[tuple[str, bool], list[InputItem]] = {}
        self._read_bytes = self._text_bytes = self._image_bytes = 0

    def conversation(self, response_id: str) -> list[Item]:
        field = "previous_response_id"
        stored = [*self._list(response_id, is_input=True), *self._list(response_id, is_input=False)]
        row = responses.find(self._connection, self._owner, response_id)  # last, as it may go
        if row is None:
            message = f"there is no response '{response_id[:100]}'. {WHY_MISSING}"
            raise InvalidRequest(message, field, "previous_response_not_found")
        if row.is_running:
            raise InvalidRequest("has not ended. Wait for it, or cancel it", field)
        return [self._parse(each, field) for each in stored]

    def item(self, item_id: str, field: str) -> Item:
        if place := Place.of(item_id):
            stored = self._list(place.response_id, place.is_input)
            if place.position < len(stored):
                return self._parse(stored[place.position], field)
        raise HTTPException(404, f"{field}: there is no item '{item_id[:100]}'. {WHY_MISSING}")

    def _list(self, response_id: str, is_input: bool) -> list[InputItem]:
        if (response_id, is_input) not in self._lists:
            if is_input:
                row = responses.find(self._connection, self._owner, response_id)
                items = inputs.read(self._connection, row.input) if row else []
            else:
                output = responses.read_output(self._connection, self._owner, response_id)
                items = [
                    InputItem(json.dumps(each).encode()) for each in json.loads(output or "[]")
                ]
            self._read_bytes += _size_bytes(items)
            _check(self._read_bytes, _MAX_READ_BYTES, "stored responses")
            self._lists[response_id, is_input] = items
        return self._lists[response_id, is_input]

    def _parse(self, stored: InputItem, field: str) -> Item:
        self._text_bytes += len(stored.json)
        _check(self._text_bytes, MAX_BODY_BYTES, "text")
        images: list[SentImage] = []
        item = Item.model_validate(json.loads(stored.json), context=images)
        for image in images:
            data = stored.images.get(str(image.source), b"")
            self._image_bytes += len(data)
            _check(self._image_bytes, MAX_IMAGES_BYTES, "images")
            image.source, image.is_url = bytearray(base64.b64encode(data)), False
            image.where = field
        return item


def _size_bytes(items: Iterable[InputItem]) -> int:
    text_bytes, images = 0, {}
    for item in items:
        text_bytes += len(item.json)
        images[id(item.images)] = item.images  # the items of one row share these
    return text_bytes + sum(len(data) for each in images.values() for data in each.values())


def _check(size_bytes: int, limit_bytes: int, what: str) -> None:
    if size_bytes > limit_bytes:
        raise TooLarge(f"refers to more than the limit of {limit_bytes} bytes of {what}", "input")
