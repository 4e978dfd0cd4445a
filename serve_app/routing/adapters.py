"""The fleet's adapters, as their folders are now. To its clients each is a model."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from deployments.adapters.listing import Listed, Listing, adapter_problem
from deployments.protocol.specs import ModelSpec
from serve_app.config import INGRESS
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import Counts

logger = logging.getLogger("ray.serve")

_PERIOD_S = 1.0
_LEAST_PERIOD_S = 0.2  # when requests name adapters that are not known
_CPU_PART = 0.01  # of a core, that watching may take


@dataclass(frozen=True)
class Fault:
    base: str
    name: str
    cause: str


class Adapters:
    def __init__(self) -> None:
        self.served: dict[str, Model] = {}
        self.faults: list[Fault] = []  # of the refused, and of the served whose new files are
        self._bases: Mapping[str, Model] = {}
        self._specs: Mapping[str, ModelSpec] = {}
        self._routes: Collection[str] = ()
        self._listings: dict[tuple[str, str], Listing] = {}  # by model and version
        self._removed: dict[str, Model] = {}  # their last requests are still to be counted
        self._scanning = asyncio.Lock()
        self._scanned_s, self._period_s = 0.0, _PERIOD_S

    def configure(
        self, bases: Mapping[str, Model], specs: Mapping[str, ModelSpec], routes: Collection[str]
    ) -> None:
        """The next scan reads these."""
        self._bases, self._specs, self._routes = bases, specs, routes

    @property
    def are_configured(self) -> bool:
        return any(spec.adapters for spec in self._specs.values())

    def take_counts(self) -> dict[str, Counts]:
        """Of those that have had traffic since the last time."""
        models = self._removed | self.served
        self._removed = {n: each for n, each in self._removed.items() if each.meter.open_calls}
        news = {name: each for name, each in models.items() if each.meter.has_news}
        return {n: replace(each.meter.take(0), parent=each.deployment) for n, each in news.items()}

    async def refresh(self) -> None:
        """Returns once a scan that began after this call is in effect."""
        if not (self.are_configured or self.served or self.faults):
            return
        asked_s = time.monotonic()
        async with self._scanning:
            if self._scanned_s > asked_s:
                return
            await asyncio.sleep(self._scanned_s + _LEAST_PERIOD_S - asked_s)
            started_s, bases, specs = time.monotonic(), self._bases, self._specs
            try:
                self._take(await asyncio.to_thread(self._scan, bases, specs), bases, specs)
            except Exception:  # routing goes on with the last scan
                logger.exception("Reading the adapters failed")
            self._scanned_s = started_s

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(self._period_s)
            await self.refresh()

    def _scan(
        self, bases: Mapping[str, Model], specs: Mapping[str, ModelSpec]
    ) -> dict[str, dict[str, Listed]]:
        started_s, found, listings = time.thread_time(), {}, {}
        for name, base in bases.items():
            if adapters := specs[name].adapters:
                spec, plan = base.spec, base.plan
                listing = self._listings.get(key := (name, plan.version))
                listings[key] = listing or Listing(plan.pin.apply(spec) if plan.pin else spec)
                found[name] = listings[key].scan(adapters)
        # A scan that reads new adapters is no measure of the next.
        wanted_s = (time.thread_time() - started_s) / _CPU_PART
        self._listings, self._period_s = listings, max(_PERIOD_S, min(wanted_s, 2 * self._period_s))
        return found

    def _take(
        self,
        found: Mapping[str, Mapping[str, Listed]],
        bases: Mapping[str, Model],
        specs: Mapping[str, ModelSpec],
    ) -> None:
        """Of two with one name, that which the config names wins, and then that which is served."""
        owners = {n: name for name, spec in specs.items() for n in (name, *spec.aliases)}
        owners |= {name: name for name in (INGRESS, *self._routes)}
        served: dict[str, Model] = {}
        faults = []

        def precedence(pair: tuple[str, Listed]) -> tuple[bool, bool]:
            before = self.served.get(pair[1].ref.name)
            is_named = isinstance(specs[pair[0]].adapters, dict)
            return not is_named, not (before and before.deployment == pair[0])

        pairs = [(base, each) for base, listed in found.items() for each in listed.values()]
        for base, each in sorted(pairs, key=precedence):
            name, fault = each.ref.name, each.fault
            if name in owners:
                fault = fault or f"its name is taken by '{owners[name]}'"
            elif each.is_served:
                before = self.served.get(name) or self._removed.pop(name, None)
                served[name] = Model(bases[base].link, each.ref, before.meter if before else None)
                owners[name] = base
            if fault:
                faults.append(Fault(base, name, fault))
        for new in set(faults).difference(self.faults):
            logger.warning("%s", adapter_problem(new.base, new.name, new.cause))
        self._removed |= {name: each for name, each in self.served.items() if name not in served}
        self.served, self.faults = served, faults
