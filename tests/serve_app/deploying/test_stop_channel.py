import asyncio
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from serve_app.deploying.stop_channel import SOCKET_VARIABLE, StopChannel, obey_launcher


class Ingress:
    def __init__(self):
        self.in_flight, self.events = 1, []
        self.task = asyncio.create_task(
            obey_launcher(lambda: self.events.append("closed"), self.abort, lambda: self.in_flight)
        )

    def abort(self):
        self.events.append("aborted")
        self.in_flight = 0


@pytest.fixture
async def launched(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv(SOCKET_VARIABLE, f"{folder}/stop")
        with closing(StopChannel(Path(folder, "stop"))) as channel:
            ingresses = [Ingress(), Ingress()]
            await asyncio.sleep(0.05)
            yield channel, ingresses


async def test_draining_waits_for_every_ingress(launched):
    channel, (first, second) = launched
    draining = asyncio.create_task(asyncio.to_thread(channel.drain, 60))
    first.in_flight = 0
    await first.task
    assert not draining.done()
    second.in_flight = 0
    await draining
    assert first.events == second.events == ["closed"]


async def test_what_outlasts_the_drain_is_aborted(launched):
    channel, ingresses = launched
    await asyncio.to_thread(channel.drain, 0.1)
    await asyncio.to_thread(channel.abort, 60)
    assert [each.events for each in ingresses] == [["closed", "aborted"]] * 2
