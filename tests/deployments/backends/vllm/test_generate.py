"""VllmEngine and the CPU patch, over stand-ins with the shape of vLLM's objects."""

import asyncio
import io
from types import SimpleNamespace

import pytest
import torch

from deployments.backends.vllm.cpu_seeds import patch_runner
from deployments.backends.vllm.generate import StepLog, VllmEngine
from deployments.backends.vllm.yielding import HoldFile
from deployments.engine.interfaces import Job
from deployments.errors import InvalidRequest
from tests.support.fakes import ByteTokenizer


class SleepyLlm:
    def __init__(self, enable_sleep_mode):
        self.model_config = SimpleNamespace(enable_sleep_mode=enable_sleep_mode)
        self.calls = []

    async def sleep(self, level, mode):
        self.calls.append((level, mode, asyncio.get_running_loop()))

    async def wake_up(self):
        self.calls.append(asyncio.get_running_loop())

    def shutdown(self):
        pass


async def test_sleep_and_wake_run_on_the_loop_that_serves_requests():
    engine = VllmEngine(llm := SleepyLlm(True), ByteTokenizer(), 257, StepLog(1), HoldFile())
    with pytest.raises(InvalidRequest):  # before it reaches vLLM
        await anext(engine.generate(Job([1], 1, grammar="start: (")))
    await asyncio.to_thread(engine.sleep)
    await asyncio.to_thread(engine.wake)
    engine.close()
    assert llm.calls == [(1, "wait", asyncio.get_running_loop()), asyncio.get_running_loop()]


def test_an_engine_without_sleep_mode_says_so():
    with pytest.raises(io.UnsupportedOperation, match="sleep mode"):
        VllmEngine(SleepyLlm(False), ByteTokenizer(), 257, StepLog(1), HoldFile()).sleep()


def test_a_discarded_sample_leaves_its_generator_alone():
    def seeded():
        return torch.Generator().manual_seed(1)

    class Runner:
        input_batch = SimpleNamespace(generators={0: seeded(), 1: seeded()})
        discard_request_mask = SimpleNamespace(np=[True, False])

        def _sample(self):
            return [torch.rand(1, generator=each) for each in self.input_batch.generators.values()]

        def _bookkeeping_sync(self):
            generator = self.input_batch.generators[0]
            generator.set_offset(generator.get_offset() - 4)

    patch_runner(Runner)
    runner, first = Runner(), torch.rand(1, generator=seeded())
    assert runner._sample()[1] == first
    runner._bookkeeping_sync()
    runner.discard_request_mask.np[0] = False
    assert [draw == first for draw in runner._sample()] == [True, False]
