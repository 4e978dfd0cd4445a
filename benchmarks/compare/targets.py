"""The ratios that Fleetserve aims for, and how each is read from the results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    work: str
    against: str
    target: float | None
    workload: str
    ours: tuple[str, ...]  # each "server/model". The best one counts
    rivals: tuple[str, ...]  # the same, or just "server"
    by_first_token: bool = False


@dataclass(frozen=True)
class Outcome:
    model: str  # the one of ours that counts
    ours: Mapping[str, Any]
    theirs: Mapping[str, Any]
    ratio: float  # above 1, Fleetserve is faster
    ratio_without_speculation: float | None


_VLLM = ("vllm-chat",)
_LLAMA = ("llama-server", "llama-server-unified")
_POOLS = ("llama-pool", "llama-pool-20")
_PLAIN = "fleetserve-no-speculation"
_CHAT, _GPT = ("fleetserve/chat",), ("fleetserve/gpt",)
_ACTION, _RERANKER = ("fleetserve/action",), ("fleetserve/reranker",)
_INT8, _GGUF = ("fleetserve-variants/int8",), ("fleetserve-variants/gguf",)
_NATIVE_GGUF = ("fleetserve-native-gguf/native_gguf",)
_NATIVE_ACTION = ("fleetserve-native-gguf/native_action",)
_FASTEST = (*_CHAT, "fleetserve-variants/onnx")

# fmt: off
ROWS = (
    Row("Chat, fp32, 1 stream", "vLLM", 1.0, "chat-1", _CHAT, _VLLM),
    Row("Chat, fp32, 16 streams", "vLLM", 1.0, "chat-16", _CHAT, _VLLM),
    Row("Chat, fp32, fastest backend, 1 stream", "vLLM", 1.25, "chat-1", _FASTEST, _VLLM),
    Row("Chat, fp32, fastest backend, 16 streams", "vLLM", 1.25, "chat-16", _FASTEST, _VLLM),
    Row("Chat, int8, 1 stream", "vLLM in fp32 (unequal precision)", 2, "chat-1", _INT8, _VLLM),
    Row("Chat that quotes its prompt", "No speculation", 1.5, "quote", _CHAT, (f"{_PLAIN}/chat",)),
    Row("Second turn, first token", "No prefix reuse", 10, "second-turn", _CHAT,
        ("fleetserve-variants/no_reuse",), by_first_token=True),
    Row("Native GPT, fp32, 16 streams", "vLLM", 1.1, "gpt-16", _GPT, ("vllm-gpt",)),
    Row("Rerank, fp32", "vLLM", 1.15, "rerank", _RERANKER, ("vllm-rerank",)),
    Row("Rerank, fp32", "sentence-transformers", None, "rerank", _RERANKER,
        ("sentence-transformers",)),
    Row("GGUF chat, Q8_0, 16 streams", "llama-server", 0.9, "chat-16", _GGUF, _LLAMA),
    Row("GGUF chat, Q8_0, 16 streams, `native`", "llama-server", 0.9, "chat-16", _NATIVE_GGUF,
        _LLAMA),
    Row("Actions, 20 bots", "llama-server", 1.1, "actions", _ACTION, _LLAMA),
    Row("Actions, 20 bots, `native`", "llama-server", 1.1, "actions", _NATIVE_ACTION, _LLAMA),
    Row("Actions, 20 bots", "A pool of Llama processes", 1.2, "actions", _ACTION, _POOLS),
    Row("Actions, 20 bots, `native`", "A pool of Llama processes", 1.2, "actions", _NATIVE_ACTION,
        _POOLS),
    Row("Whole graph, 16 streams", "The bare engine", 0.9, "chat-16", _CHAT, ("bare-engine",)),
    Row("Chat, fp32, 1 stream", "transformers serve", None, "chat-1", _CHAT,
        ("transformers-serve",)),
    Row("Chat, fp32, 16 streams", "transformers serve", None, "chat-16", _CHAT,
        ("transformers-serve",)),
    Row("Chat, fp32, 16 streams", "A thread per request", 5, "chat-16", _CHAT,
        ("generate-threads",)),
)
# fmt: on


def find(results: Results, where: str, workload: str) -> Mapping[str, Any] | None:
    """A workload's figures at "server" or "server/model", if it ran there without error."""
    server, _, wanted = where.partition("/")
    for model, workloads in results["servers"].get(server, {}).get("models", {}).items():
        if wanted in ("", model) and "rate_per_s" in workloads.get(workload, {}):
            return workloads[workload]
    return None


def judge(results: Results, row: Row) -> Outcome | None:
    """None unless both sides were measured."""

    def speed(figures: Mapping[str, Any]) -> float:
        if row.by_first_token:
            return 1 / figures["first_token_ms"]["p50"]
        return figures["rate_per_s"]["median"]

    ours, rivals = (_measured(results, side, row.workload) for side in (row.ours, row.rivals))
    if not ours or not rivals:
        return None
    best, theirs = max(ours, key=lambda where: speed(ours[where])), max(rivals.values(), key=speed)
    model = best.partition("/")[2]
    plain = find(results, f"{_PLAIN}/{model}", row.workload)
    # The bare engine speculates too, so only a peer is a fair match for the plain figure.
    against_peer = not row.rivals[0].startswith(("fleetserve", "bare-engine"))
    plain_ratio = speed(plain) / speed(theirs) if plain and against_peer else None
    return Outcome(model, ours[best], theirs, speed(ours[best]) / speed(theirs), plain_ratio)


def _measured(results: Results, side: tuple[str, ...], workload: str) -> dict[str, Any]:
    return {where: figures for where in side if (figures := find(results, where, workload))}


def why_unmeasured(results: Results, row: Row) -> str:
    sides = row.rivals if _measured(results, row.ours, row.workload) else row.ours
    server = sides[0].partition("/")[0]
    entry = results["servers"].get(server)
    return (
        f"{server} {'not run' if entry is None else 'missing' if 'missing' in entry else 'failed'}"
    )
