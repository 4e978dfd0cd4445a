"""Reads a batch's input once, a page at a time: it names the bad lines, and lists the good ones."""

import hashlib
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from typing import Any

from sqlalchemy import Row

from serve_app.batches import files, lines, records
from serve_app.batches.answers import LineId
from serve_app.batches.endpoints import ENDPOINTS
from serve_app.batches.jsonl import (
    MAX_LINES,
    BadLine,
    RawLine,
    check_encoding,
    check_line,
    split_lines,
)
from serve_app.batches.leases import Lease
from serve_app.batches.patient_store import PatientStore
from serve_app.store.errors import OverQuota

MAX_ERRORS = 100
_MODEL_CHARS = 256  # more than any model's name has


class Validation:
    def __init__(
        self,
        store: PatientStore,
        lease: Lease,
        batch: Row[Any],
        queue_of: Callable[[str | None], str],
    ) -> None:
        """`queue_of` takes a body's `model`."""
        self._store, self._lease, self._batch = store, lease, batch
        self._queue_of = lru_cache(1024)(queue_of)
        self._errors: list[dict[str, Any]] = []
        self._models: set[str | None] = set()  # two are enough to know that they differ

    async def run(self) -> bool:
        """Begins the batch, or ends it with its errors. True if it has begun."""
        store, lease, errors = self._store, self._lease, self._errors
        await self._list_lines()
        for number, first in await store.read(lines.find_repeats, lease.batch_id, MAX_ERRORS):
            message = f"line {first} has the same custom_id"
            errors.append(BadLine("duplicate_custom_id", message, "custom_id").at(number))
        if not (errors or self._models):
            errors.append(BadLine("empty_file", "the file has no requests").at(None))
        if not errors:
            model = next(iter(self._models)) if len(self._models) == 1 else None
            quota_bytes = store.quota_bytes(self._batch.client)
            try:
                await store.write(records.begin, lease, model, quota_bytes)
                return True
            except OverQuota as error:
                errors.append(BadLine("over_store_quota", str(error)).at(None))
        while await store.write(lines.discard_some, lease):
            pass
        errors.sort(key=lambda error: error["line"] or 0)
        if len(errors) >= MAX_ERRORS:
            message = f"only the first {MAX_ERRORS} bad lines are named"
            errors[MAX_ERRORS:] = [BadLine("too_many_errors", message).at(None)]
        await store.write(records.end, lease, "failed", errors)
        return False

    async def _list_lines(self) -> None:
        rows: list[dict[str, Any]] = []
        count = 0
        async for line in split_lines(self._pieces()):
            try:
                if (count := count + 1) == 1:
                    check_encoding(line)
                elif count > MAX_LINES:
                    message = f"a batch has at most {MAX_LINES} requests. Split the file here"
                    raise BadLine("too_many_lines", message)
            except BadLine as error:  # of the whole file
                self._errors.append(error.at(line.number))
                break
            try:
                rows.append(await self._row_for(line))
            except BadLine as error:
                self._errors.append(error.at(line.number))
            if len(self._errors) == MAX_ERRORS:
                break
            if len(rows) == lines.PAGE_LINES:
                await self._store.write(lines.add, self._lease, rows)
                rows = []
        if rows:
            await self._store.write(lines.add, self._lease, rows)

    async def _row_for(self, line: RawLine) -> dict[str, Any]:
        checked = await check_line(line.text, ENDPOINTS[self._batch.endpoint])
        model = checked.model and checked.model[:_MODEL_CHARS]
        if len(self._models) < 2:
            self._models.add(model)
        line_id = LineId(self._batch.id, line.number, checked.custom_id)
        return {
            "number": line.number,
            "start": line.start,
            "size_bytes": len(line.text),
            "custom_id_digest": hashlib.sha256(checked.custom_id.encode()).digest()[:16],
            "queue": self._queue_of(model),
            "prefix_key": checked.prefix_key,
            "reserved_bytes": line_id.reserved_bytes(),
        }

    async def _pieces(self) -> AsyncIterator[bytes]:
        """Small ones, so that no search of one for line breaks takes long."""
        async for piece in files.read(self._store, self._batch.input_file_id):
            for start in range(0, len(piece), files.CHUNK_BYTES):
                yield piece[start : start + files.CHUNK_BYTES]
