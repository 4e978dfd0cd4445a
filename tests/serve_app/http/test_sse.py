import asyncio

import pytest

from deployments.errors import EngineFailure, InvalidRequest
from serve_app.http import sse


async def sent_by(stream, on_frame=lambda frame: None, receive=None):
    sent = []

    async def send(message):
        if frame := message.get("body", b"").decode():
            sent.append(frame)
            await (on_frame(frame) or asyncio.sleep(0))

    await (await stream.opened())({}, receive or asyncio.Event().wait, send)
    return sent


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

    stream = sse.EventStream(frames(), str)
    sent = await sent_by(stream, lambda frame: heard.set() if frame[0] == ":" else None)
    sent = [frame for index, frame in enumerate(sent) if frame not in sent[index + 1 : index + 2]]
    assert sent[:4] == [": keep-alive\n\n", "one", ": keep-alive\n\n", "two"]


async def test_an_early_error_is_raised_and_a_late_one_is_the_last_frame():
    async def frames(first, error):
        for frame in first:
            yield frame
        raise error

    def stream(*args):
        return sse.EventStream(frames(*args), lambda problem: problem.message)

    with pytest.raises(InvalidRequest):
        await stream([], InvalidRequest("too long")).opened()
    assert await sent_by(stream(["one"], EngineFailure("it broke"))) == ["one", "it broke"]
    assert "secret" not in (await sent_by(stream(["one"], OSError("/srv/secret"))))[-1]


@pytest.mark.parametrize("client", ["hangs up", "stops reading"])
async def test_the_reply_is_closed_when_its_client_is_gone(monkeypatch, client):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(sse, "SEND_TIMEOUT_S", 0.02 if client == "stops reading" else 1e9)
    closed, never = asyncio.Event(), asyncio.Event()

    async def frames():
        try:
            while True:
                yield "frame"
        finally:
            closed.set()

    async def hang_up():
        return {"type": "http.disconnect"}

    stream = sse.EventStream(frames(), str)
    sent = await sent_by(stream, lambda _: never.wait(), hang_up if client == "hangs up" else None)
    await asyncio.wait_for(closed.wait(), 60)
    assert len(sent) <= 1
