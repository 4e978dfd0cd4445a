import asyncio
import pickle
import shutil
import struct
import subprocess
from dataclasses import replace

import pytest

from deployments.errors import Unavailable
from deployments.protocol import step_stream
from deployments.protocol.messages import Delta
from deployments.protocol.step_stream import StepReceiver, StepSender, StreamAddress


@pytest.fixture
async def receiver():
    heard = asyncio.Queue()
    receiver = StepReceiver("127.0.0.1", lambda *item: heard.put_nowait(item))
    receiver.heard = heard
    yield receiver
    receiver.close()


async def reply(*texts, steps=None):
    for index, text in enumerate(texts):
        if steps:
            await steps[index].wait()
        yield Delta(text)


async def test_a_step_of_many_replies_is_one_message_on_one_connection(receiver, monkeypatch):
    messages, loads = [], pickle.loads
    monkeypatch.setattr(step_stream.pickle, "loads", lambda b: messages.append(b) or loads(b))
    sender, endpoint, steps = StepSender(), await receiver.endpoint(), []
    steps += [asyncio.Event() for _ in "abc"]
    calls = asyncio.gather(
        *(
            sender.deliver(reply(*"abc", steps=steps), StreamAddress(endpoint, str(n)))
            for n in range(16)
        )
    )
    for step, text in zip(steps, "abc", strict=True):
        step.set()
        heard = [await receiver.heard.get() for _ in range(16)]
        assert heard == [(str(n), Delta(text)) for n in range(16)]
    await calls
    assert (len(messages), len(receiver.transports)) == (3, 1)


async def test_a_message_larger_than_a_read_arrives_whole(receiver):
    address = StreamAddress(await receiver.endpoint(), "id")
    await StepSender().deliver(reply("é" * 2**21, "end"), address)
    assert [(await receiver.heard.get())[1].text for _ in range(2)] == ["é" * 2**21, "end"]


async def test_nothing_is_read_from_a_peer_without_the_secret(receiver):
    endpoint, message = await receiver.endpoint(), pickle.dumps([("id", Delta("forged"))])
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    writer.write(bytes(32) + struct.pack("<Q", len(message)) + message)
    assert await reader.read() == b""
    assert receiver.heard.empty()
    writer.close()


async def test_a_broken_connection_fails_its_replies_and_the_next_one_reconnects(receiver):
    async def endless():
        while True:
            yield Delta("x")
            await asyncio.sleep(0.001)

    sender, address = StepSender(), StreamAddress(await receiver.endpoint(), "old")
    call = asyncio.create_task(sender.deliver(endless(), address))
    await receiver.heard.get()
    next(iter(receiver.transports)).abort()
    with pytest.raises(ConnectionError):
        await call
    await asyncio.sleep(0)
    await sender.deliver(reply("a"), replace(address, stream_id="new"))
    while (heard := await receiver.heard.get())[0] == "old":
        pass
    assert heard == ("new", Delta("a"))
    receiver.close()
    with pytest.raises(Unavailable, match="cannot connect"):
        await StepSender().deliver(reply("a"), address)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_it_is_encrypted_when_ray_is(receiver, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert", tmp_path / "key"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=ray -addext"
    command += f" subjectAltName=IP:127.0.0.1 -out {cert} -keyout {key}"
    await asyncio.to_thread(subprocess.run, command.split(), check=True, capture_output=True)
    files = {"TLS_CA_CERT": cert, "TLS_SERVER_CERT": cert, "TLS_SERVER_KEY": key}
    for name, value in {"USE_TLS": 1, **files}.items():
        monkeypatch.setenv(f"RAY_{name}", str(value))
    await StepSender().deliver(reply("a"), StreamAddress(await receiver.endpoint(), "id"))
    assert await receiver.heard.get() == ("id", Delta("a"))
    assert next(iter(receiver.transports)).get_extra_info("peercert")
