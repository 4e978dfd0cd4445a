"""Finds the files that this replica shares with the others on its Ray node."""

from pathlib import Path

import ray

from deployments.files.folders import private_folder
from deployments.protocol.specs import Share
from deployments.sleep.kept_memory import kept_of_gpu
from deployments.sleep.ledger import GPU, RAM, Amounts, Claim
from deployments.sleep.ledger_file import LedgerFile


def open_node_ledger(claim: Claim, worker: str) -> LedgerFile:
    """The claim's `gpu` becomes the GPU that Ray gave this replica. It blocks briefly."""
    node_id, gpus = ray.get_runtime_context().get_node_id(), _gpus()

    def placed(amounts: Amounts) -> dict[str, int]:
        on_gpus = {f"{GPU}:{gpu}": amounts[GPU] for gpu in gpus if GPU in amounts}
        return on_gpus | {device: amounts[device] for device in amounts if device != GPU}

    capacity = placed(claim.capacity)
    if RAM in claim.resident and RAM not in capacity:  # the plan's nodes differ
        (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
        capacity[RAM] = int(node["Resources"]["memory"])
    path = _node_folder() / "ledger.json"
    on_node = Claim(capacity, placed(claim.resident), placed(claim.releasable))
    return LedgerFile(path, on_node, worker, lambda: placed(kept_of_gpu(claim)))


def device_files(share: Share) -> list[Path]:
    """For `Neighbours`. A replica with cores of its own has none. It blocks briefly."""
    if share.device == "cuda":
        return [_node_folder() / f"{GPU}-{gpu}.live" for gpu in _gpus()]
    return [] if share.threads else [_node_folder() / "cpu.live"]


def _gpus() -> list[str]:
    return ray.get_runtime_context().get_accelerator_ids().get("GPU") or []


def _node_folder() -> Path:
    """Every user may write in Ray's own."""
    context = ray.get_runtime_context()
    return private_folder(Path(context.get_temp_dir(), f"fleetserve-{context.get_node_id()}"))
