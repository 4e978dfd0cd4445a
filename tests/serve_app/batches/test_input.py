"""Input files as people save them, and the bad lines in them."""

import codecs
import json
import random

import pytest

from serve_app.batches import files, jsonl, validation
from tests.support.batches import CHAT, batching, chat, line
from tests.support.stand_in_fleet import CountingReplica, model_on


def errors_of(batch):
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    return [(error.line, error.code) for error in batch.errors.data]


async def test_lines_are_found_wherever_the_chunks_end():
    draw = random.Random(0)
    for _ in range(200):
        marks = [b"\n", b"\r\n", b" ", b"\t", b"{x}", "é".encode(), b"\n" + codecs.BOM_UTF8]
        content = b"".join(draw.choices(marks, k=draw.randrange(30)))

        async def chunks(content=content, size=draw.randint(1, 9)):  # noqa: B008
            for start in range(0, len(content), size):
                yield content[start : start + size]

        found = [each async for each in jsonl.split_lines(chunks())]
        texts = [each.removeprefix(codecs.BOM_UTF8).lstrip() for each in content.split(b"\n")]
        assert [(e.number, e.text) for e in found] == [e for e in enumerate(texts, 1) if e[1]]
        assert all(content.startswith(each.text, each.start) for each in found)


async def test_a_file_from_windows_with_odd_text_and_long_lines_is_answered(store):
    texts = {
        "nul \0": "a\0b",
        "😀\u2028": "é\u2028",
        "long": "ab" * files.CHUNK_BYTES + "c",
        "z": "",
    }
    lines = [
        json.dumps({"custom_id": key, "body": chat(text)}, ensure_ascii=False)
        for key, text in texts.items()
    ]
    replica = CountingReplica("a")
    async with batching(store, model_on(replica)) as user:
        batch = await user.run("\r\n \r\n".join(lines).encode("utf-8-sig"))
        assert (await user.read(batch.output_file_id)).keys() == texts.keys()
    assert {each.prompt.messages[0]["content"] for each in replica.requests} == {*texts.values()}


async def test_each_bad_line_is_named_by_its_number_and_none_is_run(store):
    bad = {
        b'{"custom_id": "cut", "body": {': "invalid_json_line",
        b"[1]": "invalid_json_line",
        b"[" * 1000: "invalid_json_line",
        line("half \ud800").encode(): "invalid_json_line",
        line("nan", chat(temperature=float("nan"))).encode(): "invalid_json_line",
        b'{"custom_id": "caf\xe9", "body": {}}': "invalid_encoding",
        b'{"body": {}}': "missing_required_parameter",
        line(7).encode(): "invalid_custom_id",
        line("good").encode(): "duplicate_custom_id",
        line("url", url="/v1/embeddings").encode(): "mismatched_url",
        line("get").replace("POST", "GET").encode(): "invalid_method",
        line("body", []).encode(): "invalid_body",
        line("stream", chat(stream=True)).encode(): "unsupported_parameter",
    }
    replica = CountingReplica("a")
    async with batching(store, model_on(replica)) as user:
        batch = await user.run(b"\n".join([line("good").encode(), b"", *bad]))
    assert errors_of(batch) == list(enumerate(bad.values(), 3))
    assert "line 1 has the same" in batch.errors.data[8].message
    assert not replica.requests


GOOD = "".join(f"{line(str(number))}\n" for number in range(5))


@pytest.mark.parametrize(
    ("content", "errors"),
    [
        (b"\xef\xbb\xbf\r\n\n", [(None, "empty_file")]),
        (GOOD.encode("utf-16"), [(1, "invalid_encoding")]),
        (GOOD.encode("utf-16-be"), [(1, "invalid_encoding")]),
        (GOOD.encode(), [(5, "too_many_lines")]),
        (b"\n" + b"x" * 2**18, [(2, "line_too_long")]),
        (
            b"x\n" * 3,
            [(1, "invalid_json_line"), (2, "invalid_json_line"), (None, "too_many_errors")],
        ),
    ],
    ids=["blank", "utf-16", "utf-16-be", "many", "long", "all bad"],
)
async def test_a_file_that_cannot_be_read_says_why(sqlite, monkeypatch, content, errors):
    monkeypatch.setattr(validation, "MAX_LINES", 4)
    monkeypatch.setattr(validation, "MAX_ERRORS", 2)
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 1000)
    async with batching(sqlite) as user:
        assert errors_of(await user.run(content)) == errors


async def test_a_batch_s_own_fields_are_checked(sqlite):
    async with batching(sqlite) as user:
        body = {"input_file_id": (await user.upload(b"x")).id, "endpoint": CHAT}
        for field, value in [
            ("endpoint", "/v1/files"),
            ("completion_window", "soon"),
            ("completion_window", "31d"),
            ("metadata", {str(key): "" for key in range(17)}),
        ]:
            refusal = await user.http.post("/v1/batches", json=body | {field: value})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
