"""Stores a response before its reply ends, so that it can be read at once from any ingress.

A request that did not ask for it is never failed by the store, and is held up only briefly.
"""

import asyncio
import hashlib
from contextlib import suppress

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Delta
from serve_app.api.responses.items import Item
from serve_app.api.responses.output import ResponseOutput
from serve_app.api.responses.recall import owner_in
from serve_app.api.responses.request import ResponsesBody
from serve_app.http.blocks import Block
from serve_app.http.image_parts import locate_images
from serve_app.routing.clients import current_caller
from serve_app.store import responses
from serve_app.store.errors import OverQuota, StoreUnavailable
from serve_app.store.inputs import Input, InputItem
from serve_app.store.store import Store

WAIT_S = 1.0
_SLOWEST_BYTES_PER_S = 20e6  # a large input gets longer
_taking_back: set[asyncio.Task[None]] = set()


def will_store(body: ResponsesBody, store: Store) -> bool:
    """Raises StoreUnavailable if the request asks for it in vain."""
    if body.store is False or not store.config.keep_responses_s:
        if body.background:
            cause = "`store` is false" if body.store is False else "this fleet stores no responses"
            raise InvalidRequest(f"needs the response to be stored, and {cause}", "background")
        return False
    if not (body.store or body.background):
        return not (store.problem or body.only_warms or current_caller().is_batch_line)
    if store.problem:
        raise StoreUnavailable(store.problem)
    return True


class Saving:
    """Of one response, whose body has its whole history and its images loaded."""

    def __init__(self, store: Store, body: ResponsesBody, output: ResponseOutput) -> None:
        self.store, self.owner, self.output = store, owner_in(store), output
        self._body = body

    async def save(self, response: responses.Response) -> None:
        """Raises StoreUnavailable or OverQuota."""
        await self._write(response, await self._input())

    async def before_end(self, blocks: list[Block], last: Delta) -> None:
        """Afterwards, the output says truly whether it is stored."""
        response = self.output.whole(blocks, last)
        self.output.is_stored = False
        if self._body.store:
            await self.save(response)
            self.output.is_stored = True
        elif not self.store.problem:
            with suppress(StoreUnavailable, OverQuota):
                self.output.is_stored = await self._save_promptly(response)

    async def _save_promptly(self, response: responses.Response) -> bool:
        sent = await self._input()
        sizes = (len(each) for item in sent.items for each in (item.json, *item.images.values()))
        writing = asyncio.create_task(self._write(response, sent))
        try:
            await asyncio.wait([writing], timeout=WAIT_S + sum(sizes) / _SLOWEST_BYTES_PER_S)
        finally:
            if is_late := not writing.done():
                _taking_back.add(task := asyncio.create_task(self._take_back(writing)))
                task.add_done_callback(_taking_back.discard)
        if is_late:
            raise self.store.report("it is locked, or slow")
        writing.result()
        return True

    async def _take_back(self, writing: asyncio.Task[None]) -> None:
        """The reply has said `store: false`."""
        with suppress(StoreUnavailable, OverQuota):
            await writing
            await self.store.write(responses.remove, self.owner, self.output.id)
            await self.store.scrub()

    async def _write(self, response: responses.Response, sent: Input) -> None:
        client = self.owner.client
        await self.store.write(
            responses.add, client, response, sent, self.store.quota_bytes(client)
        )

    async def _input(self) -> Input:
        if isinstance(self._body.input, str):  # too little work to be worth a thread
            return self._as_stored()
        return await asyncio.to_thread(self._as_stored)

    def _as_stored(self) -> Input:
        return Input.of(self.owner.client, [_as_stored(item) for item in self._body.items()])


def _as_stored(item: Item) -> InputItem:
    files = {sent: sent.loaded.data for sent in locate_images(item) if sent.loaded}
    digests = {sent: hashlib.sha256(data).hexdigest() for sent, data in files.items()}
    text = item.model_dump_json(by_alias=True, exclude_defaults=True, context=digests)
    return InputItem(text.encode(), {digests[sent]: data for sent, data in files.items()})
