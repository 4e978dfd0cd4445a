"""An item's id names its response and its place there, so no table of items is needed."""

import re
from typing import NamedTuple

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{24})(?P<input>i?)(?P<index>[0-9]{1,6})")


class Place(NamedTuple):
    response_id: str
    is_input: bool
    position: int

    @classmethod
    def of(cls, item_id: str) -> "Place | None":
        if not (found := _ITEM_ID.fullmatch(item_id)):
            return None
        return cls(f"resp_{found['response']}", bool(found["input"]), int(found["index"]))

    def item_id(self, prefix: str) -> str:
        response = self.response_id.removeprefix("resp_")
        return f"{prefix}_{response}{'i' if self.is_input else ''}{self.position}"
