"""Which adapters a model has now, and why any of them is refused. Nothing here loads one."""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from deployments.adapters.base import AdapterBase
from deployments.adapters.folders import Stamp, fetch_adapter, is_path, stamp_of
from deployments.errors import LoadError
from deployments.files.names import ADAPTER_CONFIG
from deployments.protocol.messages import AdapterRef
from deployments.protocol.specs import ALIAS, ALIAS_RULE, GenerativeSpec, ModelSpec
from deployments.sizing.model_shape import read_shape

GONE_AFTER_S = 1.5  # a folder that is deleted and copied anew is missing for a moment
WHOLE_FOLDER = "*"
"""Stands for a name where the fault is that of the folder of adapters."""
_DOWNLOAD_WAIT_S = 5
_HUB_RETRY_S = 30


@dataclass(frozen=True)
class Listed:
    ref: AdapterRef
    is_served: bool  # an adapter whose new files are at fault still is, by those who hold it
    fault: str | None = None
    stamp: Stamp | None = None
    missing_since_s: float | None = None


class Listing:
    """`scan` blocks, and is for one thread at a time."""

    def __init__(self, spec: ModelSpec) -> None:
        assert isinstance(spec, GenerativeSpec), "the plan refuses adapters for any other"
        self._spec = spec
        self._known: dict[str, Listed] = {}
        self._fetches: dict[str, tuple[float, Future[Path]]] = {}  # by hub id, with their starts
        self._threads = ThreadPoolExecutor(4, "adapters")

    def scan(self, adapters: dict[str, str] | str) -> dict[str, Listed]:
        """By name, for the value of a model's `adapters`."""
        try:
            self._base  # noqa: B018  # read once, and not for each adapter
        except LoadError as error:
            return self._known | _whole_fault(f"their base model cannot be read: {error}")
        sources, fault = sources_of(adapters)
        wait([self._fetch(s) for s in sources.values() if self._needs_fetch(s)], _DOWNLOAD_WAIT_S)
        found = {name: self._check(name, source) for name, source in sources.items()}
        now_s = time.monotonic()
        for name, last in self._known.items():
            was_in_folder = isinstance(adapters, str) and name not in found and last.is_served
            if was_in_folder or (name in found and found[name].stamp == frozenset()):
                since_s = last.missing_since_s or now_s
                if now_s - since_s < GONE_AFTER_S:
                    found[name] = replace(last, missing_since_s=since_s)
                elif name in found:
                    found[name] = replace(found[name], is_served=False, missing_since_s=since_s)
        self._known = found
        return found | _whole_fault(fault) if fault else found

    @cached_property
    def _base(self) -> AdapterBase:
        return AdapterBase(self._spec, read_shape(self._spec).description)

    def _check(self, name: str, source: str) -> Listed:
        ref, last = AdapterRef(name, source), self._known.get(name)
        if not re.fullmatch(ALIAS, name, re.ASCII):
            return Listed(ref, False, f"its name {ALIAS_RULE}")
        was_served, stamp = bool(last and last.is_served), None
        try:
            folder = self._folder(source)
            ref = ref if is_path(source) else replace(ref, revision=folder.name)
            base, stamp = self._base, stamp_of(folder)
            if last and (last.ref, last.stamp) == (ref, stamp):
                return replace(last, missing_since_s=None)
            base.read(folder)
        except LoadError as error:
            kept = last.ref if last and was_served else ref
            return Listed(kept, was_served, str(error), stamp)
        return Listed(ref, True, None, stamp)

    def _folder(self, source: str) -> Path:
        if is_path(source):
            return Path(source).expanduser()
        if not (fetch := self._fetches[source][1]).done():
            raise LoadError("it is still being downloaded", transient=True)
        return fetch.result()

    def _needs_fetch(self, source: str) -> bool:
        if is_path(source) or source not in self._fetches:
            return not is_path(source)
        started_s, fetch = self._fetches[source]
        is_transient = fetch.done() and getattr(fetch.exception(), "transient", False)
        return is_transient and time.monotonic() - started_s > _HUB_RETRY_S

    def _fetch(self, source: str) -> Future[Path]:
        fetch = self._threads.submit(fetch_adapter, source, None, self._spec)
        self._fetches[source] = time.monotonic(), fetch
        return fetch


def adapter_problem(model: str, name: str, cause: str) -> str:
    """For the operator."""
    what = "The adapters" if name == WHOLE_FOLDER else f"The files of adapter '{name}'"
    return f"{what} of {model} are refused: {cause}"


def describe_local(model: str, spec: ModelSpec) -> tuple[int, list[str]]:
    """How many of a model's adapters can serve, and the others' problems. It downloads none."""
    if not spec.adapters:
        return 0, []
    local, remote = spec.adapters, 0
    if isinstance(spec.adapters, dict):
        local = {name: source for name, source in spec.adapters.items() if is_path(source)}
        remote = len(spec.adapters) - len(local)
    found = Listing(spec).scan(local).values()
    problems = [adapter_problem(model, e.ref.name, e.fault) for e in found if e.fault]
    return remote + sum(each.is_served for each in found), problems


def _whole_fault(cause: str) -> dict[str, Listed]:
    return {WHOLE_FOLDER: Listed(AdapterRef(WHOLE_FOLDER, ""), False, cause)}


def sources_of(adapters: dict[str, str] | str) -> tuple[dict[str, str], str | None]:
    """By name, or why there are none. Hidden subfolders are left for copies under way."""
    if isinstance(adapters, dict):
        return adapters, None
    folder = Path(adapters).expanduser().absolute()
    try:
        if (folder / ADAPTER_CONFIG).exists():
            return {}, f"{folder.name} is one adapter. Name it, as in `adapters: {{NAME: SOURCE}}`"
        found = (each for each in sorted(folder.iterdir()) if not each.name.startswith((".", "__")))
        return {each.name: str(each) for each in found if each.is_dir()}, None
    except OSError as error:
        return {}, f"the folder {folder.name} cannot be read: {error.strerror}"
