"""The comparisons that the report shows, each of one workload on Fleetserve and on a peer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.compare import workloads as work
from benchmarks.compare.weights import TWIN

Results = Mapping[str, Any]
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    title: str
    workload: work.Workload
    ours: tuple[str, str]  # a server, and one of its models
    theirs: Mapping[str, str]  # the peer's settings: each one's label, by server
    their_model: str
    target: float | None = None  # the least ratio that is wanted


class Outcome(NamedTuple):
    ours: Figures
    theirs: Figures
    their_server: str  # the peer's fastest setting

    @property
    def ratio(self) -> float:
        return _rate(self.ours) / _rate(self.theirs)


def judge(results: Results, row: Row) -> Outcome | None:
    """None if a side has not been measured."""
    ours = _find(results, *row.ours, row.workload)
    outcomes = [
        Outcome(ours, theirs, server)
        for server in row.theirs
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
        figures = entry.get("models", {}).get(model, {}).get(row.workload.name, {})
        if cause := entry.get("error") or figures.get("error"):
            return f"{server} failed: {' '.join(cause.replace('|', ' ').split())}"
    return f"{servers[0]} not run"


def find(entry: Mapping[str, Any], model: str, workload: work.Workload) -> Figures | None:
    figures = entry.get("models", {}).get(model, {}).get(workload.name)
    return figures if figures and "error" not in figures else None


def _find(results: Results, server: str, model: str, workload: work.Workload) -> Figures | None:
    return find(results["servers"].get(server, {}), model, workload)


def _rate(figures: Figures) -> float:
    return figures["rate_per_s"]["median"]


def _vllm(model: str) -> dict[str, str]:
    return {f"vllm-{model}-{dtype}": f"vLLM, {dtype}" for dtype in ("bfloat16", "float32")}


def _chat(title: str, workloads: Sequence[work.Workload]) -> list[Row]:
    return [Row(title, each, ("fleetserve", "chat"), _vllm("chat"), "chat") for each in workloads]


def _gguf(
    title: str, model: str, their_model: str, targets: Mapping[work.Workload, float | None]
) -> list[Row]:
    theirs = {f"llama-server-{their_model}{layout}": "llama-server" for layout in ("", "-unified")}
    ours = "fleetserve-gguf", model
    return [Row(title, each, ours, theirs, their_model, target) for each, target in targets.items()]


def _family(title: str, model: str, twin_target: float) -> list[Row]:
    ours, twin = ("fleetserve-families", model), {"fleetserve-families": "Its dense twin"}
    vllm_targets = {work.SHORT_1: 1.3, work.SHORT_12: 1.3, work.PROMPT_1: 1.1}
    return [
        *(Row(title, each, ours, twin, TWIN, twin_target) for each in work.FAMILY),
        *(Row(title, each, ours, _vllm(model), model, vllm_targets[each]) for each in work.FAMILY),
    ]


def _encoder(title: str, workload: work.Workload, model: str) -> list[Row]:
    peers = {
        f"vllm-{workload.name}": "vLLM, float32",
        "sentence-transformers": "sentence-transformers",
    }
    ours = "fleetserve-others", model
    return [Row(title, workload, ours, {s: label}, model) for s, label in peers.items()]


ROWS = (
    *_chat("Chat, greedy", work.GREEDY),
    *_chat("Chat, sampled", work.SAMPLED),
    *_chat("Chat, shared system prompt", [work.SHARED_24]),
    *(
        Row(f"Prompts, {dtype}", work.PROMPTS_6, ("fleetserve", model), _vllm("chat"), "chat", 1.1)
        for dtype, model in (("float32", "float32"), ("bfloat16", "chat"))
    ),
    Row(
        "Chat, SmolLM2-1.7B", work.SHORT_4, ("fleetserve-others", "large"), _vllm("large"), "large"
    ),
    *_family("Gemma 3", "gemma3", 0.85),
    *_family("Qwen3-MoE", "qwen3_moe", 0.6),
    *_family("Qwen3.5", "qwen3_5", 0.7),
    *(
        Row("`int4`", each, ("fleetserve", "int4"), {"fleetserve": "Our bfloat16"}, "chat", 1)
        for each in work.GREEDY
    ),
    *_gguf(
        "Q4_K_M, SmolLM2-1.7B",
        "q4_k_m",
        "q4_k_m",
        {work.BRIEF_1: 1.1, work.BRIEF_6: 1.5, work.PAGE_1: 1.5},
    ),
    *_gguf("Q8_0", "q8_0", "q8_0", dict.fromkeys(work.GREEDY, 1)),
    *_gguf("Q8_0, game bots", "bots", "bots", {work.BOTS_20: 1.5}),
    *_gguf("Q8_0 on `llama_cpp`", "llama_cpp", "q8_0", dict.fromkeys(work.GREEDY)),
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
