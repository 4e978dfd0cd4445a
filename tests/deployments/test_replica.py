"""A replica in this process: what it loads at a start and a wake, and what reaches its log."""

import asyncio
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from deployments import replica
from deployments.chat import Chat
from deployments.errors import LoadError, Unavailable
from deployments.files.pins import Pin
from deployments.files.sources import Source
from deployments.protocol.messages import GenerateRequest, merge
from deployments.sizing.shares import standalone_share
from tests.support.planning import spec
from tests.support.stand_in_fleet import until


@pytest.fixture(autouse=True)
def outside_serve(monkeypatch):
    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="worker"))
    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replica, "log_at_once", lambda level: None)
    monkeypatch.setattr(replica, "device_files", lambda share: [])
    monkeypatch.setattr(replica.Replica, "_keep_reporting", ignore)


async def ignore(*_):
    pass


async def start(model, share, **options):
    started = Chat.__new__(Chat)
    await started.__init__("chat", model, [share], ignore, **options)
    return started


async def reply(started):
    request = GenerateRequest("Hello", max_tokens=4, sampling={"temperature": 0}, stream=False)
    return merge([delta async for delta in started.generate(request)]).token_ids


def retrain(folder):
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "next").write_bytes(weights[:-64] + bytes(range(64)))
    (folder / "next").replace(folder / "model.safetensors")


async def test_replaced_weights_are_refused_at_a_wake_and_at_a_start(
    tiny_chat_folder, tmp_path, monkeypatch, caplog
):
    def full_cache(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(replica, "suspension_of", full_cache)
    folder = shutil.copytree(tiny_chat_folder, tmp_path / "model")
    model = spec(folder, sleep_after_s=0, max_context=64, backend="transformers")
    share, pin = standalone_share(model, "cpu"), Pin.of(model)
    started = await start(model, share, pin=pin)
    assert await reply(started)
    await until(lambda: started._cycle.phase == "asleep")
    retrain(folder)
    waiting = asyncio.create_task(reply(started))
    await until(started._cycle._task.done)
    assert not waiting.done()
    waiting.cancel()
    assert "has changed since the deploy" in caplog.text
    for backend in ("transformers", "native", "llama_cpp", "onnx", "vllm"):
        with pytest.raises(LoadError, match=r"^model\.safetensors of .* has changed"):
            await start(model, replace(share, backend=backend), pin=pin)


@pytest.mark.skipif(sys.platform != "linux" or not find_spec("llama_cpp"), reason="maps a GGUF")
async def test_weights_that_are_overwritten_in_memory_answer_nothing(tmp_path):
    bundled = Source.of(spec("builtin:sumobot"))
    path = shutil.copy(bundled.folder / bundled.file, tmp_path / "m.gguf")
    model = spec(path, backend="llama_cpp", max_context=64)
    started = await start(model, standalone_share(model, "cpu"), pin=Pin.of(model))
    assert await reply(started)
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    with pytest.raises(Unavailable, match="have changed"):
        await reply(started)


async def test_a_replica_outlasts_an_outage_and_keeps_its_commit(
    hub, tiny_chat_folder, monkeypatch
):
    monkeypatch.setattr(replica, "_HUB_PAUSE_S", 0)
    commit = hub.push_folder("org/repo", tiny_chat_folder)
    model = spec("org/repo", load_retries=0, max_context=64, backend="transformers")
    share, pin = standalone_share(model, "cpu"), Pin.of(model)
    hub.push("org/repo", {"README.md": "moved"})
    faults = iter([503] * 4)
    hub.fault = lambda *_: next(faults, None)
    with pytest.raises(LoadError, match="answered 503"):
        await start(model, share, pin=pin)
    started = await start(model, share, pin=pin, waits_for_hub=True)
    await started.reconfigure({"spec": model.model_dump(mode="json")})
    assert await reply(started)
    assert started.spec.revision == commit


LOGGING = """
import logging, os, sys, warnings
from ray.serve._private.common import ServeComponentType
from ray.serve._private.logging_utils import configure_component_logger
from ray.serve.schema import LoggingConfig
from deployments.files.replica_log import log_at_once

configure_component_logger(
    component_name="chat", component_id="1", component_type=ServeComponentType.REPLICA,
    logging_config=LoggingConfig(logs_dir=sys.argv[1]), max_bytes=0, backup_count=0,
    buffer_size=1000,
)
log_at_once()
log = open(os.path.join(sys.argv[1], os.listdir(sys.argv[1])[0]))
for name in ("deployments.sleep.cycle", "ray.serve", "a_library"):
    logging.getLogger(name).warning("from %s", name)
    assert log.read().count(f"from {name}") == 1, name
warnings.warn("from Python")
assert "from Python" in log.read()
logging.getLogger("ray.serve").info("an access line")
assert not log.read()
"""


def test_warnings_are_in_the_file_at_once_on_serves_fast_path(tmp_path):
    env = os.environ | {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
    child = subprocess.run([sys.executable, "-c", LOGGING, tmp_path], env=env, check=False)
    assert child.returncode == 0, [path.read_text() for path in tmp_path.iterdir()]
