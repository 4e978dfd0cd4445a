"""A model of a Ray cluster under load, for comparing autoscaling policies. Nothing is served.

Replicas are placed by Ray's rule, take time to start and to drain, and wait if they find no room.
Requests are a fluid: a replica works on `max_concurrency` at once, more slowly the fuller it is,
and is not slowed by its neighbours on the GPU. The rest queue, up to a limit.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serve_app.autoscaling.demand import LoadSample
from serve_app.planning.placement import UNIT, units
from serve_app.planning.plan import Plan

Floats = NDArray[np.float64]
Policy = Callable[[Mapping[str, LoadSample], float], Mapping[str, int]]

STEP_S = 2.0  # also the latency target: a request is on time if it starts in the step it arrives
DECIDE_EVERY_STEPS = 2
FULL_SERVICE_S = 8.0  # of one request on a full replica; half that on an empty one
FIRST_TOKEN_MS = 200.0
DRAIN_S = 10.0
MAX_QUEUE = 512
LOOK_BACK_STEPS = 3


class Queues:
    """The requests of many models at once. All arrays have one shape."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.running, self.waiting, self.on_time = np.zeros((3, *shape))

    def step(self, arrivals: Floats, slots: Floats) -> None:
        fullness = np.minimum(self.running / np.maximum(slots, 1), 1)
        self.running *= 1 - STEP_S / (FULL_SERVICE_S * (1 + fullness) / 2)
        self.running[self.running < 0.01] = 0
        room = np.maximum(slots - self.running, 0)
        self.on_time += np.clip(room - self.waiting, 0, arrivals)
        started = np.minimum(self.waiting + arrivals, room)
        self.running += started
        self.waiting = np.minimum(self.waiting + arrivals - started, MAX_QUEUE)


@dataclass(eq=False)
class Replica:
    model: str
    node: int = -1  # -1: not placed
    gpus: tuple[int, ...] = ()
    ready_at: float = np.inf


class Replicas:
    """Where each replica is, and whether it is ready."""

    def __init__(self, plan: Plan, start_s: Mapping[str, float]) -> None:
        (pool,) = plan.pools.values()
        self._free = [[UNIT] * gpus for gpus in pool.gpus_per_node]
        self._shares = {name: units(model.num_gpus) for name, model in plan.models.items()}
        self._start_s = start_s
        self._random = np.random.default_rng(0)
        self._unplaced: list[Replica] = []
        self._draining: deque[tuple[float, Replica]] = deque()
        self.of: dict[str, list[Replica]] = {name: [] for name in plan.models}

    def scale(self, targets: Mapping[str, int], now: float) -> None:
        for name, target in targets.items():
            replicas = self.of[name]
            while len(replicas) < target:
                replicas.append(Replica(name))
                self._unplaced.append(replicas[-1])
            while len(replicas) > target:  # like Serve, stop the newest first
                if (replica := replicas.pop()).node < 0:
                    self._unplaced = [other for other in self._unplaced if other is not replica]
                else:
                    self._draining.append((now + DRAIN_S, replica))
        while self._draining and self._draining[0][0] <= now:
            self._book(self._draining.popleft()[1], -1)
        full: set[int] = set()
        self._unplaced = [r for r in self._unplaced if not self._place(r, now, full)]

    def serving(self, now: float, wanted: Floats) -> list[int]:
        """How many of each model take requests in this step."""
        return self.running(now)

    def running(self, now: float) -> list[int]:
        return [sum(replica.ready_at <= now for replica in each) for each in self.of.values()]

    def is_waking(self, name: str) -> bool:
        return False

    def gpus_in_use(self) -> float:
        return sum(UNIT - free for node in self._free for free in node) / UNIT

    def _place(self, replica: Replica, now: float, full: set[int]) -> bool:
        share = self._shares[replica.model]
        for node in () if share in full else self._random.permutation(len(self._free)):
            roomy = sorted(
                (f, gpu) for gpu, f in enumerate(self._free[node]) if f >= min(share, UNIT)
            )
            if len(roomy) >= (count := -(-share // UNIT)):
                replica.node, replica.gpus = node, tuple(gpu for _, gpu in roomy[:count])
                replica.ready_at = now + self._start_s[replica.model]
                self._book(replica, 1)
                return True
        full.add(share)
        return False

    def _book(self, replica: Replica, sign: int) -> None:
        for gpu in replica.gpus:
            self._free[replica.node][gpu] -= sign * min(self._shares[replica.model], UNIT)


@dataclass(frozen=True)
class Outcome:
    attainment: float  # the part of all requests that started on time
    mean_gpus: float
    starts: int  # of replicas


def simulate(
    plan: Plan, replicas: Replicas, arrivals: Floats, policy: Policy, warm_up_steps: int
) -> Outcome:
    """Run a policy on `arrivals` [steps, models], from the minimums. The warm-up is not scored."""
    targets: Mapping[str, int] = {name: model.min_replicas for name, model in plan.models.items()}
    concurrency = np.array([model.share.max_concurrency for model in plan.models.values()])
    queues = Queues((len(targets),))
    ongoing: deque[Floats] = deque(maxlen=LOOK_BACK_STEPS)
    gpu_steps, starts = 0.0, 0
    for step, arriving in enumerate(arrivals):
        now = step * STEP_S
        if step == warm_up_steps:
            queues.on_time[:], gpu_steps, starts = 0, 0.0, 0
        replicas.scale(targets, now)
        load = queues.running * (1 - STEP_S / FULL_SERVICE_S) + queues.waiting + arriving
        slots = concurrency * replicas.serving(now, load / concurrency)
        queues.step(arriving, slots)
        ongoing.append(queues.running + queues.waiting)
        if step % DECIDE_EVERY_STEPS:
            continue
        gpu_steps += DECIDE_EVERY_STEPS * replicas.gpus_in_use()
        running = replicas.running(now)
        wait_ms = queues.waiting / np.maximum(slots, 1) * FULL_SERVICE_S * 1000
        latency_ms = ((FIRST_TOKEN_MS + wait_ms) * (queues.running > 0)).tolist()
        means = np.mean(ongoing, axis=0).tolist()
        samples = {
            name: LoadSample(
                len(each),
                running[i],
                means[i],
                latency_ms[i],
                sum(r.node < 0 for r in each),
                is_waking=replicas.is_waking(name),
            )
            for i, (name, each) in enumerate(replicas.of.items())
        }
        targets = policy(samples, now)
        starts += sum(max(0, targets[name] - sample.target) for name, sample in samples.items())
    scored = arrivals[warm_up_steps:]
    return Outcome(queues.on_time.sum() / scored.sum(), gpu_steps / len(scored), starts)
