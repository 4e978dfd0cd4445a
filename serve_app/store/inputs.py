"""Keeps the input of responses so that a conversation takes linear space.

An input is the longest of the client's kept inputs with which it begins, and one row for the rest.
That holds whether the client refers to its history or sends it again. A row goes with the last
response that needs it. Whoever adds or releases one must hold the client's `quota.lock`.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import (
    Connection,
    Integer,
    bindparam,
    delete,
    exists,
    insert,
    literal_column,
    select,
)

from serve_app.store.tables import input_images, inputs, responses

ROW_BYTES = 256  # about what a row and its index entries take

_KEPT = select(inputs.c.digest).where(inputs.c.digest.in_(bindparam("digests", expanding=True)))
_INSERT = insert(inputs)


@dataclass(frozen=True)
class InputItem:
    json: bytes  # on one line
    images: Mapping[str, bytes] = field(default_factory=dict)  # by the digest that `json` has


@dataclass(frozen=True)
class Input:
    items: Sequence[InputItem]
    digests: Sequence[str]  # for each item, of the client and all items up to it

    @classmethod
    def of(cls, client: str, items: Sequence[InputItem]) -> "Input":
        so_far, digests = hashlib.sha256(client.encode()), []
        for item in items:
            so_far.update(b"\n" + item.json)
            digests.append(so_far.hexdigest()[:32])
        return cls(items, digests)

    @property
    def digest(self) -> str | None:
        return self.digests[-1] if self.digests else None


def add(connection: Connection, new: Input) -> int:
    """Returns the bytes that it added."""
    kept = set(connection.scalars(_KEPT, {"digests": new.digests}))
    start = max((at + 1 for at, digest in enumerate(new.digests) if digest in kept), default=0)
    if not (rest := new.items[start:]):
        return 0
    lines = b"\n".join(item.json for item in rest)
    images = {digest: data for item in rest for digest, data in item.images.items()}
    size_bytes = sum(ROW_BYTES + len(each) for each in (lines, *images.values()))
    parent = new.digests[start - 1] if start else None
    row = {"digest": new.digest, "parent": parent, "size_bytes": size_bytes, "lines": lines}
    connection.execute(_INSERT, row)
    for digest, data in images.items():
        image = {"input": new.digest, "digest": digest, "data": data}
        connection.execute(insert(input_images), image)
    return size_bytes


def release(connection: Connection, digest: str | None) -> int:
    """Delete those rows of an input that nothing needs any more. Returns their bytes."""
    children, own = inputs.alias("children"), bindparam("own", type_=inputs.c.digest.type)
    unneeded = delete(inputs).where(
        inputs.c.digest == own,
        ~exists().where(responses.c.input == own),
        ~exists().where(children.c.parent == own),
    )
    deleting, freed_bytes = unneeded.returning(inputs.c.parent, inputs.c.size_bytes), 0
    while digest and (row := connection.execute(deleting, {"own": digest}).first()):
        digest, freed_bytes = row.parent, freed_bytes + row.size_bytes
    return freed_bytes


def read(connection: Connection, digest: str | None, with_images: bool = True) -> list[InputItem]:
    """Each item gets the images of its whole row. Empty if the input has been deleted."""
    first = select(inputs.c.digest, inputs.c.parent, literal_column("0", Integer).label("depth"))
    chain = first.where(inputs.c.digest == digest).cte("chain", recursive=True)
    earlier = select(inputs.c.digest, inputs.c.parent, chain.c.depth + 1)
    chain = chain.union_all(earlier.where(inputs.c.digest == chain.c.parent))
    images: dict[str, dict[str, bytes]] = {}
    if with_images:
        files = select(input_images).join(chain, chain.c.digest == input_images.c.input)
        for image in connection.execute(files):
            images.setdefault(image.input, {})[image.digest] = image.data
    rows = select(inputs.c.digest, inputs.c.lines).join(chain, chain.c.digest == inputs.c.digest)
    return [
        InputItem(line, images.get(row.digest, {}))
        for row in connection.execute(rows.order_by(chain.c.depth.desc()))
        for line in row.lines.split(b"\n")
    ]
