"""The runner suite on the fast path, with a tiny native GPT."""

import pytest

from deployments.executors.fast_path import try_fast_path
from tests.gpu.device import DEVICE, ON_GPU
from tests.support.runner_suite import RunnerSuite
from tests.support.tiny_gpt import ON_TRITON, VOCAB_SIZE, gpt_reference, gpt_share, paths, tiny_gpt

INTERPRETABLE = True
LAYERS = 2 if ON_GPU else 1


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        model, share = tiny_gpt(LAYERS, DEVICE), gpt_share(DEVICE)
        runner, report = try_fast_path(model, VOCAB_SIZE, share, "tiny", ON_TRITON, model)
    assert paths(report) == ("triton", None)
    return runner


@pytest.fixture(scope="module")
def reference():
    return gpt_reference(LAYERS)


class TestFastPath(RunnerSuite):
    pass
