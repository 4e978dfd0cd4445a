"""Measures what a replica that has gone to sleep still holds of its GPU."""

import logging
import math
import sys

import psutil

from deployments.protocol.budgets import CUDA_CONTEXT_BYTES, MIB, USABLE_MEMORY
from deployments.sizing import hardware
from deployments.sleep.ledger import GPU, Amounts, Claim

logger = logging.getLogger(__name__)

_SLACK_BYTES = 256 * MIB  # contexts differ in size, which USABLE_MEMORY leaves room for


def kept_of_gpu(claim: Claim) -> Amounts:
    """What it holds beyond the claim's resident part, in the ledger's units."""
    if GPU not in claim.releasable or not (gpu_bytes := hardware.gpu_memory_bytes()):
        return {}
    unit_bytes = gpu_bytes[0] * USABLE_MEMORY / claim.capacity[GPU]
    kept_bytes = held_gpu_bytes() - claim.resident[GPU] * unit_bytes
    if kept_bytes <= _SLACK_BYTES:
        return {}
    logger.warning("Asleep, it holds %d MiB more of its GPU than planned", kept_bytes // MIB)
    return {GPU: math.ceil(kept_bytes / unit_bytes)}


def held_gpu_bytes() -> int:
    """The driver's figure covers every runtime. In some containers only torch's is to be had."""
    process = psutil.Process()
    pids = {each.pid for each in (process, *process.children(recursive=True))}
    torch = sys.modules.get("torch")
    reserved_bytes = torch.cuda.memory_reserved() if torch else 0
    torch_bytes = reserved_bytes and CUDA_CONTEXT_BYTES + reserved_bytes
    return max(hardware.gpu_bytes_of(pids), torch_bytes)
