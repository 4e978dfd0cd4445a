"""A vLLM whose private names have changed is refused, never left unpatched."""

import runpy
import sys
from types import ModuleType

import pytest

from deployments.backends.vllm import cpu_seeds
from deployments.errors import LoadError


def test_a_runner_that_has_moved_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", ModuleType("vllm"))
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.cpu_model_runner", None)
    with pytest.raises(LoadError, match="`vllm` extra"):
        runpy.run_path(cpu_seeds.__file__)


def test_a_runner_that_lacks_a_method_or_its_generators_is_refused():
    class Runner:
        def _sample(self):
            pass

    with pytest.raises(LoadError, match="_bookkeeping_sync"):
        cpu_seeds.patch_runner(Runner)
    with pytest.raises(LoadError, match="input_batch"):
        Runner()._sample()
