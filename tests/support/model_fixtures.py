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
