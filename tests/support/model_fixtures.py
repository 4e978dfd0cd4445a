"""Model folders that tests in several places share. Each imports what it needs when it is used."""

import pytest


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The folder of each model in CONFIGS."""
    from tests.support.planning import CONFIGS, write_model

    root = tmp_path_factory.mktemp("shelf")
    return {name: write_model(root / name, config) for name, config in CONFIGS.items()}


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    from tests.support.tiny_rerankers import save_qwen3

    return save_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def kalm(tmp_path_factory):
    from tests.support.tiny_rerankers import save_kalm

    return save_kalm(tmp_path_factory.mktemp("kalm"))


@pytest.fixture(scope="session")
def xlm_roberta(tmp_path_factory):
    from tests.support.tiny_rerankers import save_cross_encoder

    return save_cross_encoder(tmp_path_factory.mktemp("xlm-roberta"))


@pytest.fixture(scope="session")
def tiny_chat_folder(tmp_path_factory):
    from tests.support.models import save_tiny_chat_model

    save_tiny_chat_model(folder := tmp_path_factory.mktemp("tiny-chat"))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A MockHub in place of the real one, with an empty cache. The client's pauses are skipped."""
    from types import SimpleNamespace

    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    from tests.support.mock_hub import running_hub

    with running_hub() as hub:
        hub.cache = tmp_path / "hub"
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module in (file_download, _http):
            quick = SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None})
            monkeypatch.setattr(module, "time", quick)
        yield hub
