"""A failing hub is transient and is tried again, at planning and at load. Others are told apart."""

import itertools

import pytest
from huggingface_hub import constants

from deployments.backends.loading import load_model
from deployments.errors import LoadError
from deployments.files import hub as hub_module
from deployments.files.sources import Source
from serve_app.planning.model_needs import size_models
from serve_app.planning.nodes import described_cluster
from tests.support.models import cpu_share
from tests.support.planning import GIB, spec

MODEL = {"config.json": "{}", "tokenizer.json": "{}", "model.safetensors": "weights"}
STAGES = {
    "info": lambda method, path: path.endswith("org/repo"),
    "listing": lambda method, path: "/tree/" in path,
    "head": lambda method, path: method == "HEAD" and path.endswith(".safetensors"),
    "file": lambda method, path: method == "GET" and path.endswith(".safetensors"),
}


@pytest.mark.parametrize(
    ("stage", "fault"),
    [*itertools.product(STAGES, [503, 429, "hang up"]), ("info", "stall"), ("listing", "stall")],
)
def test_an_outage_is_transient_at_every_stage(hub, monkeypatch, stage, fault):
    hub.push("org/repo", MODEL)
    hub.fault = lambda method, path: fault if STAGES[stage](method, path) else None
    source = Source.of(spec("org/repo"))
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3 if fault == "stall" else 60)
        cause = f"the hub answered {fault}" if isinstance(fault, int) else "cannot download"
        with pytest.raises(LoadError, match=cause) as error:
            source.fetch()
    assert error.value.transient
    assert source.on_disk() is None
    hub.fault = lambda *_: None
    assert (source.fetch() / "model.safetensors").read_text() == "weights"


def test_what_planning_has_fetched_is_not_taken_for_the_model_during_an_outage(hub):
    hub.push("org/repo", MODEL)
    source = Source.of(spec("org/repo"))
    source.fetch_file("config.json")
    hub.fault = lambda method, path: 503 if STAGES["listing"](method, path) else None
    with pytest.raises(LoadError, match=r"before model\.safetensors was fetched") as error:
        source.fetch()
    assert error.value.transient


@pytest.mark.parametrize(
    ("settings", "fault", "message"),
    [
        ({"source": "org/other"}, None, "neither a local path nor on the hub"),
        ({"revision": "v9"}, None, "no revision 'v9'"),
        ({"local_files_only": True}, None, "off limits"),
        ({}, 403, "answered 403"),
    ],
)
def test_a_refusal_is_final(hub, settings, fault, message):
    hub.push("org/repo", MODEL)
    hub.fault = lambda method, path: fault if method == "HEAD" else None
    with pytest.raises(LoadError, match=message) as error:
        Source.of(spec(**{"source": "org/repo"} | settings)).fetch()
    assert not error.value.transient


def test_neither_a_bad_cache_nor_a_bug_is_blamed_on_the_hub(hub, monkeypatch):
    hub.push("org/repo", MODEL)
    hub.cache.write_text("a file, where a folder should be")
    with pytest.raises(LoadError, match="HF_HUB_CACHE moves the cache") as error:
        Source.of(spec("org/repo")).fetch()
    assert not error.value.transient
    monkeypatch.setattr(hub_module, "snapshot_download", None)
    with pytest.raises(TypeError):
        Source.of(spec("org/repo")).fetch()


def test_planning_and_loading_try_again_and_do_not_fall_back(hub, tiny_chat_folder):
    hub.push_folder("org/repo", tiny_chat_folder)
    chat = spec("org/repo", load_retries=1, load_retry_delay_s=0)
    shares = [cpu_share(max_context=64), cpu_share("onnx")]

    def fail(times):
        faults = iter([503] * times)
        hub.fault = lambda *_: next(faults, None)

    fail(1)
    assert size_models({"a": chat}, described_cluster(1, 80 * GIB))[1] == {}
    fail(2)
    with pytest.raises(LoadError, match="answered 503") as error:
        load_model(chat, shares)
    assert error.value.transient
    fail(1)
    loaded = load_model(chat, shares)
    loaded.model.engine.close()
    assert loaded.fallback_reason is None
