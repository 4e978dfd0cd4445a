"""The runner suite on the fast path, with a tiny native GPT."""

import pytest

from deployments.executors.fast_path import try_fast_path
from tests.gpu.device import DEVICE, ON_GPU
from tests.support.runner_suite import RunnerSuite
from tests.support.tiny_gpt import VOCAB_SIZE, gpt_reference, gpt_share, tiny_gpt

INTERPRETABLE = True


@pytest.fixture(scope="module")
def model():
    return tiny_gpt(layers=2 if ON_GPU else 1).to(DEVICE)


@pytest.fixture(scope="module")
def runner(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        runner, report = try_fast_path(model, VOCAB_SIZE, gpt_share(DEVICE), "tiny")
    assert report == ("triton", None)
    return runner


@pytest.fixture(scope="module")
def reference(model):
    return gpt_reference(model)


class TestFastPath(RunnerSuite):
    pass
