"""Finds the ledger of the Ray node that this replica runs on."""

from pathlib import Path

import ray

from deployments.files.folders import private_folder
from deployments.sleep.kept_memory import kept_of_gpu
from deployments.sleep.ledger import GPU, RAM, Amounts, Claim
from deployments.sleep.ledger_file import LedgerFile


def open_node_ledger(claim: Claim, worker: str) -> LedgerFile:
    """The claim's `gpu` becomes the GPU that Ray gave this replica. It blocks briefly."""
    context = ray.get_runtime_context()
    node_id, gpus = context.get_node_id(), context.get_accelerator_ids().get("GPU") or []

    def placed(amounts: Amounts) -> dict[str, int]:
        on_gpus = {f"{GPU}:{gpu}": amounts[GPU] for gpu in gpus if GPU in amounts}
        return on_gpus | {device: amounts[device] for device in amounts if device != GPU}

    capacity = placed(claim.capacity)
    if RAM in claim.resident and RAM not in capacity:  # the plan's nodes differ
        (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
        capacity[RAM] = int(node["Resources"]["memory"])
    # Every user may write in Ray's own folder.
    path = private_folder(Path(context.get_temp_dir(), f"fleetserve-{node_id}")) / "ledger.json"
    on_node = Claim(capacity, placed(claim.resident), placed(claim.releasable))
    return LedgerFile(path, on_node, worker, lambda: placed(kept_of_gpu(claim)))
