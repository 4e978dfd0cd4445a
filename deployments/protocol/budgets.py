"""Figures that the plan counts on and the runtimes keep to. Both sides read them here."""

import math

MIB = 1 << 20

USABLE_MEMORY = 0.92
"""The part of a GPU or of RAM that is handed out. The driver and fragmentation take the rest."""

CUDA_CONTEXT_BYTES = 600 * MIB
"""What a process takes of a GPU before its first tensor."""

KALM_CACHE_BYTES = 256 * MIB
"""KaLM's pooled document states, which it keeps in place of KV."""

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

OFFSET_POSITIONS = frozenset({"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"})
"""Model types that number their positions from after the padding id, and so have fewer."""

MAX_GATHERED_CELLS = 16384
"""What plain attention copies out of the KV pool at a time, unless one sequence has more."""

MOST_GATHERED_RANK = 256
"""The largest rank that the GPU's kernel for adapters takes."""

ADAPTER_SPAN_ROWS = 16
"""The most rows that one program of that kernel takes."""

MOST_GRAPH_ROWS = 512


def graph_rows(max_concurrency: int) -> int:
    """The most rows that a CUDA graph has: a token for each sequence, and as many for drafts."""
    return min(MOST_GRAPH_ROWS, max(32, 16 * math.ceil(max_concurrency / 8)))
