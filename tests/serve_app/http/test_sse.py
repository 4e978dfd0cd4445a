import asyncio

import pytest

from deployments.errors import EngineFailure, InvalidRequest
from serve_app.http import sse


async def test_a_long_silence_is_filled_with_keep_alives_before_and_after_the_first_frame(
    monkeypatch,
):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    heard = asyncio.Event()

    async def frames():
        for frame in ("one", "two"):
            await heard.wait()
            heard.clear()
            yield frame

    sent = []
    async for frame in (await sse.EventStream(frames(), str).opened()).body_iterator:
        if frame not in sent[-1:]:
            sent.append(frame)
        if frame.startswith(":"):
            heard.set()
    assert sent[:4] == [": keep-alive\n\n", "one", ": keep-alive\n\n", "two"]


async def test_an_early_error_is_raised_and_a_late_one_is_the_last_frame():
    async def frames(first, error):
        for frame in first:
            yield frame
        raise error

    def stream(*args):
        return sse.EventStream(frames(*args), lambda problem: problem.message).opened()

    with pytest.raises(InvalidRequest):
        await stream([], InvalidRequest("too long"))
    late = await stream(["one"], EngineFailure("it broke"))
    assert [frame async for frame in late.body_iterator] == ["one", "it broke"]
    bug = await stream(["one"], OSError("/srv/secret"))
    assert "secret" not in [frame async for frame in bug.body_iterator][-1]
