"""The nodes that a plan is made for: those that run now, or those that the user declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import Field, model_validator

from deployments import hardware
from deployments.settings import Bytes, Settings
from deployments.shares import USABLE_MEMORY, PlanError
from deployments.sizing.backend_descriptor import Runtimes, installed_runtimes

NODE_ID_LABEL = "ray.io/node-id"
_PROBE_TIMEOUT_S = 120  # the probe's worker may have to build the app's runtime_env first
_CPUS_PER_GPU = 8
_RAM_PER_GPU_BYTES = 64 << 30


class NodeGroup(Settings):
    """Nodes of one type."""

    count: int = Field(1, ge=1, le=10_000)
    """The most nodes that the autoscaler may run."""
    cpus: float = Field(gt=0)
    """CPUs of each node."""
    memory: Bytes
    """RAM of each node."""
    gpus: int = Field(0, ge=0, le=64)
    """GPUs of each node."""
    gpu_memory: Bytes | None = None
    """Memory of each GPU, as nvidia-smi reports it."""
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
    gpu_memory_bytes: int = 0  # of its smallest GPU; 0 if they exist only in Ray's books
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    runtimes: Runtimes = field(default_factory=Runtimes)


def local_cluster() -> Cluster:
    """This machine."""
    gpus = hardware.gpu_memory_bytes()
    node = Node(hardware.cpu_count(), _local_ram_bytes(), len(gpus), min(gpus, default=0))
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
        # Ray keeps 30% of a node's memory for its object store.
        Node(group.cpus, int(group.memory * 0.7), group.gpus, group.gpu_memory or 0, group.labels)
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
            gpu_memory_bytes=probes[node["NodeID"]][0] if node["NodeID"] in probes else 0,
            labels={**node.get("Labels", {}), NODE_ID_LABEL: node["NodeID"]},
        )
        for node in alive
    )
    runtimes = installed_runtimes()
    if on_gpu := [found.on_gpu for _, found in probes.values()]:
        runtimes = replace(runtimes, on_gpu=on_gpu[0].intersection(*on_gpu))
    return Cluster(nodes, runtimes)


def _probe(nodes: list[dict[str, Any]]) -> dict[str, tuple[int, Runtimes]]:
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


def _describe_gpus() -> tuple[int, Runtimes]:
    smallest = min(hardware.gpu_memory_bytes(visible_only=False), default=0)
    return smallest, installed_runtimes()


def _local_ram_bytes() -> int:
    return int(hardware.ram_bytes() * USABLE_MEMORY)
