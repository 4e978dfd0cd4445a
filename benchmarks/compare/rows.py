"""The comparisons that the report shows, each of one workload on Fleetserve and on a peer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.compare import workloads as work

Results = Mapping[str, Any]
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    title: str
    workload: work.Workload
    ours: tuple[str, str]  # a server, and one of its models
    theirs: Mapping[str, str]  # the peer's settings: each one's label, by server
    their_model: str


class Outcome(NamedTuple):
    ours: Figures
    theirs: Figures
    against: str  # the label of the peer's fastest setting

    @property
    def ratio(self) -> float:
        return _rate(self.ours) / _rate(self.theirs)


def judge(results: Results, row: Row) -> Outcome | None:
    """None if a side has not been measured."""
    ours = _find(results, *row.ours, row.workload)
    outcomes = [
        Outcome(ours, theirs, label)
        for server, label in row.theirs.items()
        if ours and (theirs := _find(results, server, row.their_model, row.workload))
    ]
    return min(outcomes, key=lambda each: each.ratio, default=None)


def why_unmeasured(results: Results, row: Row) -> str:
    has_ours = _find(results, *row.ours, row.workload)
    servers = list(row.theirs) if has_ours else [row.ours[0]]
    model = row.their_model if has_ours else row.ours[1]
    for server in servers:
        entry = results["servers"].get(server, {})
        if "missing" in entry:
            return f"{server} missing"
        if "error" in entry or row.workload.name in entry.get("models", {}).get(model, {}):
            return f"{server} failed"
    return f"{servers[0]} not run"


def _find(results: Results, server: str, model: str, workload: work.Workload) -> Figures | None:
    models = results["servers"].get(server, {}).get("models", {})
    figures = models.get(model, {}).get(workload.name)
    return figures if figures and "error" not in figures else None


def _rate(figures: Figures) -> float:
    return figures["rate_per_s"]["median"]


def _vllm(model: str) -> dict[str, str]:
    return {f"vllm-{model}-{dtype}": f"vLLM, {dtype}" for dtype in ("bfloat16", "float32")}


def _chat(title: str, workloads: Sequence[work.Workload]) -> list[Row]:
    return [Row(title, each, ("fleetserve", "chat"), _vllm("chat"), "chat") for each in workloads]


def _gguf(title: str, model: str) -> list[Row]:
    theirs = dict.fromkeys(("llama-server", "llama-server-unified"), "llama-server")
    return [Row(title, each, ("fleetserve-others", model), theirs, "gguf") for each in work.GREEDY]


def _encoder(title: str, workload: work.Workload, model: str) -> list[Row]:
    peers = {
        f"vllm-{workload.name}": "vLLM, float32",
        "sentence-transformers": "sentence-transformers",
    }
    return [
        Row(title, workload, ("fleetserve", model), {s: label}, model) for s, label in peers.items()
    ]


ROWS = (
    *_chat("Chat, greedy", work.GREEDY),
    *_chat("Chat, sampled", work.SAMPLED),
    *_chat("Chat, shared system prompt", [work.SHARED_24]),
    Row(
        "Chat, SmolLM2-1.7B", work.SHORT_4, ("fleetserve-others", "large"), _vllm("large"), "large"
    ),
    *_gguf("Q8_0 on llama.cpp", "gguf"),
    *_gguf("Q8_0 on `native`", "native"),
    *_encoder("Rerank", work.RERANK, "reranker"),
    *_encoder("Embeddings", work.EMBED, "embedder"),
    Row(
        "Whole graph",
        work.SHORT_16,
        ("fleetserve", "chat"),
        {"bare-engine": "Our bare engine"},
        "chat",
    ),
)
