"""How a loaded model gives back its memory without being unloaded, where its backend has a way."""

import sys
from typing import Protocol

from deployments.backends.loading import AnyModel
from deployments.engine.interfaces import LoadedModel
from deployments.protocol.specs import Share
from deployments.sizing.backend_descriptor import descriptor_of


class Offload(Protocol):
    def offload(self) -> None: ...

    def restore(self) -> None: ...


class Suspension:
    """An engine gives back its own KV, or with vLLM all its memory. `weights` does the rest."""

    def __init__(self, model: object, weights: Offload | None) -> None:
        self._engine = model.engine if isinstance(model, LoadedModel) else None
        self._weights = weights
        self.lost: str | None = None  # what the latest wake had to do without

    def sleep(self) -> None:
        if self._engine:
            self._engine.sleep()
        if self._weights:
            self._weights.offload()

    def wake(self) -> None:
        if self._weights:
            self._weights.restore()
        if self._engine:
            self.lost = self._engine.wake()


def suspension_of(model: AnyModel, share: Share) -> Suspension | None:
    """None if the model has to be closed, and loaded again within the process."""
    owner = descriptor_of(share.backend).gpu_owner
    if owner == "process" and share.device == "cuda" and isinstance(model, LoadedModel):
        return Suspension(model, None)
    if owner != "torch" or sys.platform != "linux":
        return None
    from deployments.sleep.offload import FileOffload, HostOffload  # late: it imports torch

    return Suspension(model, (HostOffload if share.device == "cuda" else FileOffload)(model.held))
