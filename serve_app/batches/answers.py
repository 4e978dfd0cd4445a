"""A line of a batch's output file or error file, in OpenAI's form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

_UNANSWERED = {
    "cancelled": "the batch was cancelled before this request was answered",
    "expired": "the completion window ended before this request was answered",
}


@dataclass(frozen=True)
class Answer:
    number: int
    text: bytes  # ASCII, with its line break
    is_success: bool = False
    tokens: Mapping[str, int] = field(default_factory=dict)  # by the batch's column


@dataclass(frozen=True)
class LineId:
    batch_id: str
    number: int
    custom_id: str

    @property
    def request_id(self) -> str:
        """As the log has it."""
        return f"{self.batch_id}-{self.number}"

    def answered(self, status: int, body: bytes, tokens: Mapping[str, int]) -> Answer:
        """`body` is the route's own JSON, which is on one line."""
        head = f'{{"status_code":{status},"request_id":"{self.request_id}","body":'.encode()
        return Answer(self.number, self._text(head + body + b"}", b"null"), status == 200, tokens)

    def unanswered(self, batch_status: str) -> Answer:
        error = f'{{"code":"batch_{batch_status}","message":"{_UNANSWERED[batch_status]}"}}'
        return Answer(self.number, self._text(b"null", error.encode()))

    def reserved_bytes(self) -> int:
        """Enough for `unanswered`."""
        return max(len(self.unanswered(status).text) for status in _UNANSWERED)

    def _text(self, response: bytes, error: bytes) -> bytes:
        line_id = self.request_id.replace("batch_", "batch_req_").encode()
        fields = line_id, json.dumps(self.custom_id).encode(), response, error
        return b'{"id":"%s","custom_id":%s,"response":%s,"error":%s}\n' % fields
