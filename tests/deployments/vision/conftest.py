from contextlib import contextmanager
from functools import cache

import pytest

from deployments.backends.hf.generate import load
from deployments.text.model import TextModel
from tests.support.models import cpu_share
from tests.support.planning import spec
from tests.support.vision import save_seeing


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By a family's name: its folder, and transformers' model and processor."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, *save_seeing(folder, name)

    return save


@pytest.fixture(scope="session")
def serving():
    @contextmanager
    def serve(folder, share=None, **settings):
        chat, share = spec(folder, **settings), share or cpu_share(max_context=1024)
        model = TextModel(loaded := load(chat, share), chat, share)
        model.loaded = loaded
        try:
            yield model
        finally:
            model.engine.close()

    return serve
