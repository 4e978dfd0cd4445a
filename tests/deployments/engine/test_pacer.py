"""The pacer on a simulated device, whose steps are free up to some rows and then grow."""

import math
import random

import numpy as np
import pytest

from deployments.engine.pacer import LIVE_IS_ABOUT_S, Pacer

STEP_TOKENS = 256


class Device:
    def __init__(self, seed, free_rows, token_s):
        self.now_s, self.rng = 0.0, random.Random(seed)
        self.free_rows, self.token_s = free_rows, token_s
        self.pacer = Pacer(STEP_TOKENS, lambda: self.now_s)

    def cost_s(self, tokens):
        return 0.01 + self.token_s * max(0, tokens - self.free_rows)

    def step(self, live_rows, is_interruptible=False):
        """Its background tokens, and its time without the noise that the pacer sees."""
        tokens = int(min(self.pacer.allowance(live_rows), STEP_TOKENS))
        true_s = self.cost_s((live_rows or 0) + tokens)
        self.now_s += (seconds := true_s * self.rng.uniform(0.97, 1.03))
        if live_rows is not None:
            self.pacer.record_live(live_rows, tokens, seconds)
        elif tokens:
            self.pacer.record_alone(tokens, seconds, is_interruptible)
        return tokens, true_s


@pytest.mark.parametrize("seed", range(12))
def test_riders_keep_live_pauses_within_the_bound_and_use_the_rows_that_are_free(seed):
    rng = random.Random(seed)
    device = Device(seed, rng.choice([1, 8, 64]), rng.choice([1e-4, 1e-3, 1e-2]))
    ratios, riders = [], []
    for _ in range(30):
        rows = rng.randint(1, 4)
        assert device.step(0)[0] == 0  # a live prompt has its step to itself
        for _ in range(40):
            tokens, seconds = device.step(rows)
            ratios.append(seconds / device.cost_s(rows)), riders.append(tokens)
    assert np.percentile(ratios, 95) <= 1.3
    assert np.mean(riders) >= (device.free_rows - 4) / 3 and sum(riders) > 0


@pytest.mark.parametrize(("free_rows", "token_s"), [(1, 1e-3), (8, 1e-3), (64, 1e-4)])
def test_steps_that_cannot_be_interrupted_are_short_only_while_live_requests_are_about(
    free_rows, token_s
):
    device = Device(0, free_rows, token_s)
    assert device.step(None)[0] == STEP_TOKENS
    device.pacer.live_arrived(), device.pacer.record_first_token(0.1)
    tokens, times_s = zip(*(device.step(None) for _ in range(100)), strict=True)
    assert np.percentile(times_s, 95) <= 0.025 and tokens[-1] >= free_rows
    device.now_s += LIVE_IS_ABOUT_S
    assert device.pacer.allowance(None) == math.inf


def test_steps_that_can_be_interrupted_are_whole_but_shrink_to_fit_between_live_requests():
    device = Device(0, 1, 1e-3)
    device.pacer.live_arrived()
    assert [device.step(None, True)[0] for _ in range(10)][-1] == STEP_TOKENS
    device.pacer.record_interrupted(STEP_TOKENS)
    assert device.pacer.allowance(None) == STEP_TOKENS / 2


def test_work_that_is_held_for_a_neighbour_takes_little_of_the_time_and_never_starves():
    device = Device(0, 1, 1e-3)
    device.pacer.hold(True)
    busy_s = sum(seconds for tokens, seconds in (device.step(None) for _ in range(5000)) if tokens)
    assert 0 < busy_s < 0.03 * device.now_s
