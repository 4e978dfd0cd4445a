"""The nodes that a plan is made for: those that run now, or those that the user declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import Field, model_validator

from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.settings import Bytes, Settings
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import Runtimes, installed_runtimes
from deployments.sizing.shares import PlanError

NODE_ID_LABEL = "ray.io/node-id"
_PROBE_TIMEOUT_S = 120  # the probe's worker may have to build the app's runtime_env first
_CPUS_PER_GPU = 8
_RAM_PER_GPU_BYTES = 64 << 30


class NodeGroup(Settings):
    """Nodes of one type."""

    count: int = Field(1, ge=1, le=10_000)
    """The most nodes that the autoscaler may run."""
    cpus: float = Field(gt=0)
    """CPUs of each node, as Ray sees it."""
    memory: Bytes
    """RAM of each node."""
    gpus: int = Field(0, ge=0, le=64)
    """GPUs of each node."""
    gpu_memory: Bytes | None = None
    """Of each GPU, if there are any, as nvidia-smi reports it: a "24 GB" L4 has 23034 MiB."""
    compute_capability: float | None = Field(None, gt=0)
    """Of each GPU, such as 7.5 for a T4. Below 8.0 the plan avoids bfloat16. By default, newer."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Ray labels that these nodes have and others lack. Needed where GPUs differ in size."""

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if bool(self.gpus) != bool(self.gpu_memory):
            raise ValueError("give both gpus and gpu_memory, or neither")
        return self


class ClusterSpec(Settings):
    """`args.cluster`: the cluster at its largest, in place of the nodes that run now."""

    nodes: tuple[NodeGroup, ...] = Field(min_length=1)
    """Every type of node that takes replicas."""
    vllm: bool | None = None
    """Whether the GPU nodes have vLLM. By default, whether the node that makes the plan has it."""


@dataclass(frozen=True)
class Node:
    cpus: float
    ram_bytes: int  # what replicas may take
    gpus: int = 0
    gpu_memory_bytes: int = 0  # of its smallest GPU; 0 if they cannot be used, or do not exist
    labels: Mapping[str, str] = field(default_factory=dict)
    compute_capability: tuple[int, int] | None = None  # of its oldest GPU
    gpu_obstacle: str | None = None  # why its GPUs cannot be used: their driver or generation

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Ray's rule for a label selector whose values are `in(a,b)` or `!in(a,b)`."""
        return all(
            (self.labels.get(key) in rule.partition("(")[2][:-1].split(",")) != rule.startswith("!")
            for key, rule in selector.items()
        )


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    runtimes: Runtimes = field(default_factory=Runtimes)

    @property
    def gpu_memory_bytes(self) -> int:
        """Of the largest GPU that can be used, or 0."""
        return max((node.gpu_memory_bytes for node in self.nodes if node.gpus), default=0)

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        """Of the oldest GPU that can be used."""
        known = (node.compute_capability for node in self.nodes if node.gpu_memory_bytes)
        return min(filter(None, known), default=None)

    @property
    def gpu_obstacle(self) -> str | None:
        return next((node.gpu_obstacle for node in self.nodes if node.gpu_obstacle), None)


def local_cluster() -> Cluster:
    """This machine."""
    gpus = hardware.gpus()
    node = Node(hardware.cpu_count(), _local_ram_bytes(), len(gpus), **_gpu_facts(gpus))
    return Cluster((node,), installed_runtimes())


def described_cluster(gpus: int, gpu_memory_bytes: int) -> Cluster:
    """One node with these GPUs, the CPUs and RAM that usually come with them, and every runtime."""
    size = max(gpus, 1)
    return Cluster((Node(_CPUS_PER_GPU * size, _RAM_PER_GPU_BYTES * size, gpus, gpu_memory_bytes),))


def declared_cluster(declared: ClusterSpec) -> Cluster:
    """The nodes of `args.cluster`, whose runtimes are taken to be GPU builds."""
    installed = installed_runtimes()
    has_vllm = "vllm" in installed.on_gpu if declared.vllm is None else declared.vllm
    on_gpu = Runtimes().on_gpu if has_vllm else Runtimes().on_gpu - {"vllm"}
    nodes = tuple(
        Node(
            cpus=group.cpus,
            ram_bytes=int(group.memory * 0.7),  # Ray keeps 30% for its object store
            gpus=group.gpus,
            gpu_memory_bytes=group.gpu_memory or 0,
            labels=group.labels,
            compute_capability=divmod(round(10 * group.compute_capability), 10)
            if group.compute_capability
            else None,
        )
        for group in declared.nodes
        for _ in range(group.count)
    )
    return Cluster(nodes, replace(installed, on_gpu=on_gpu))


def live_cluster(declared: ClusterSpec | None = None) -> Cluster:
    """The declared cluster if there is one, else the Ray cluster that this process is part of."""
    if declared is not None:
        return declared_cluster(declared)
    import ray  # `fleetserve plan` should not wait for this import

    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda n: n["NodeID"])
    probes = _probe([node for node in alive if node["Resources"].get("GPU")])
    nodes = tuple(
        Node(
            cpus=node["Resources"].get("CPU", 0),
            ram_bytes=int(node["Resources"].get("memory", 0)) if alive[1:] else _local_ram_bytes(),
            gpus=int(node["Resources"].get("GPU", 0)),
            labels={**node.get("Labels", {}), NODE_ID_LABEL: node["NodeID"]},
            **(probes[node["NodeID"]][0] if node["NodeID"] in probes else {}),
        )
        for node in alive
    )
    runtimes = installed_runtimes()
    if on_gpu := [found.on_gpu for _, found in probes.values()]:
        runtimes = replace(runtimes, on_gpu=on_gpu[0].intersection(*on_gpu))
    return Cluster(nodes, runtimes)


def _probe(nodes: list[dict[str, Any]]) -> dict[str, tuple[dict[str, Any], Runtimes]]:
    """Ask each GPU node. The task reserves nothing: on a redeploy every GPU may be taken."""
    import ray

    task = ray.remote(num_cpus=0)(_describe_gpus)
    answers = {
        node["NodeID"]: task.options(label_selector={NODE_ID_LABEL: node["NodeID"]}).remote()
        for node in nodes
    }
    try:
        return dict(
            zip(answers, ray.get([*answers.values()], timeout=_PROBE_TIMEOUT_S), strict=True)
        )
    except ray.exceptions.RayError as error:
        raise PlanError(
            f"a GPU node did not report its memory ({type(error).__name__}). Check that every "
            "node has Fleetserve installed, or describe the nodes in args.cluster"
        ) from error


def _describe_gpus() -> tuple[dict[str, Any], Runtimes]:
    """A task that reserves no GPU sees those that its node's raylet sees."""
    return _gpu_facts(hardware.gpus()), installed_runtimes()


def _gpu_facts(gpus: Sequence[hardware.Gpu]) -> dict[str, Any]:
    """Fields of a Node. Ray may give a replica any of its GPUs, so the worst one counts."""
    obstacle = next(filter(None, map(hardware.gpu_obstacle, gpus)), None)
    capabilities = (gpu.compute_capability for gpu in gpus)
    return {
        "gpu_memory_bytes": 0 if obstacle else min((gpu.memory_bytes for gpu in gpus), default=0),
        "compute_capability": min(filter(None, capabilities), default=None),
        "gpu_obstacle": obstacle,
    }


def _local_ram_bytes() -> int:
    return int(hardware.ram_bytes() * USABLE_MEMORY)
