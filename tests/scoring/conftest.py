import pytest

from tests.scoring import tiny_rerankers


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return tiny_rerankers.save_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def kalm(tmp_path_factory):
    return tiny_rerankers.save_kalm(tmp_path_factory.mktemp("kalm"))


@pytest.fixture(scope="session")
def xlm_roberta(tmp_path_factory):
    return tiny_rerankers.save_cross_encoder(tmp_path_factory.mktemp("xlm-roberta"))
