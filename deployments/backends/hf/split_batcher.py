"""The batcher of a described model. On a CPU under load, two half batches run side by side.

Threads that share one batch wait for each other in every layer, and all of them wait while Python
prepares it. Two teams wait less. A batch that is alone still gets every thread.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from deployments.engine.step_health import StepHealth
from deployments.protocol.specs import Device
from deployments.scoring.batcher import Batcher, Input, Result
from deployments.scoring.schedule import BatchLimits


def unpadded_batcher(
    forward: Callable[[Sequence[Input]], Iterable[Result]],
    limits: BatchLimits,
    health: StepHealth,
    device: Device,
) -> Batcher[Input, Result]:
    return (SplitBatcher if device == "cpu" else Batcher)(forward, limits.unpadded(), health)


class SplitBatcher(Batcher[Input, Result]):
    def __init__(
        self,
        forward: Callable[[Sequence[Input]], Iterable[Result]],
        limits: BatchLimits,
        health: StepHealth,
    ) -> None:
        threads = torch.get_num_threads()
        lanes = 1 if threads % 2 else 2

        def forward_in_lane(inputs: Sequence[Input]) -> Iterable[Result]:
            lane_threads = threads if self.has_one_batch() else threads // lanes
            if torch.get_num_threads() != lane_threads:  # of this thread's team
                torch.set_num_threads(lane_threads)
            return forward(inputs)

        limits = replace(limits.unpadded(), tokens=limits.tokens // lanes)
        super().__init__(forward_in_lane, limits, health, lanes)
