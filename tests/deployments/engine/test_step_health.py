from contextlib import suppress
from types import SimpleNamespace

import pytest

from deployments.engine import step_health
from deployments.engine.step_health import MOST_FAILED_STEPS, STALL_S, StepHealth
from deployments.errors import EngineFailure


def fail(health, message="no"):
    with suppress(RuntimeError), health.step():
        raise RuntimeError(message)


def test_only_failures_in_a_row_count():
    health = StepHealth()
    for _ in range(3):
        with health.step():
            pass
        for _ in range(MOST_FAILED_STEPS - 1):
            fail(health)
        health.check()
    fail(health)
    with pytest.raises(EngineFailure, match="in a row"):
        health.check()


def test_one_sticky_cuda_error_is_enough_and_running_out_of_memory_is_not():
    health = StepHealth("cuda")
    fail(health, "CUDA error: out of memory")
    health.check()
    fail(health, "CUDA error: an illegal memory access was encountered")
    with pytest.raises(EngineFailure, match="CUDA"):
        health.check()


@pytest.mark.parametrize(
    ("device", "wall_s", "cpu_s", "stalled"),
    [
        ("cpu", STALL_S - 1, 0, False),
        ("cpu", STALL_S + 1, 3, True),
        ("cpu", 3 * STALL_S, 2 * STALL_S, False),
        ("cpu", 7200, 7200, True),
        ("cuda", STALL_S + 1, STALL_S, True),
    ],
)
def test_a_long_step_that_computes_is_no_stall(monkeypatch, device, wall_s, cpu_s, stalled):
    def set_clocks(wall_s, cpu_s):
        clocks = SimpleNamespace(monotonic=lambda: wall_s, process_time=lambda: cpu_s)
        monkeypatch.setattr(step_health, "time", clocks)

    health, verdict = StepHealth(device), False
    set_clocks(0, 0)
    with health.step():
        set_clocks(wall_s, cpu_s)
        try:
            health.check()
        except EngineFailure:
            verdict = True
    assert verdict == stalled
    health.check()
