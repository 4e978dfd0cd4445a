"""Models that exist only as a config.json, and Ray's placement rule written out naively."""

import json
import struct

from pydantic import TypeAdapter

from deployments.protocol.specs import ModelSpec
from serve_app.planning.nodes import NODE_ID_LABEL, Cluster, Node

GIB = 1 << 30


def llama(hidden, layers, heads, kv_heads, inner, vocab=128256, context=131072, **more):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    } | more


ENCODER = {"vocab_size": 30522, "hidden_size": 384, "num_hidden_layers": 6}
CONFIGS = {
    "135m": llama(576, 30, 9, 3, 1536, 49152, 8192, tie_word_embeddings=True),
    "1b": llama(2048, 16, 32, 8, 8192, tie_word_embeddings=True),
    "8b": llama(4096, 32, 32, 8, 14336),
    "8b-awq": llama(4096, 32, 32, 8, 14336, quantization_config={"quant_method": "awq", "bits": 4}),
    "70b": llama(8192, 80, 64, 8, 28672),
    "qwen3": llama(1024, 28, 16, 8, 3072, model_type="qwen3", head_dim=128),
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
    },
    "bert": ENCODER
    | {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
    },
    "kalm": {
        "model_type": "t5gemma2",
        "is_encoder_decoder": True,
        "dtype": "float16",
        "decoder": ENCODER | {"num_attention_heads": 4, "max_position_embeddings": 32768},
    },
}


def write_model(folder, config):
    """A folder whose weight file lists no tensors, so that the config alone is read."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    return folder


def spec(source, kind="chat", **settings):
    return TypeAdapter(ModelSpec).validate_python({"kind": kind, "source": str(source), **settings})


def live(*nodes):
    """A cluster of (GPUs, GiB of each) nodes that have ids."""
    return Cluster(
        tuple(
            Node(8 * max(gpus, 1), 256 * GIB, gpus, gib * GIB, {NODE_ID_LABEL: f"n{index}"})
            for index, (gpus, gib) in enumerate(nodes)
        )
    )


def place_on(gpus, size):
    """The free ten-thousandths of a node's GPUs once Ray has placed `size`, or None."""
    gpus = sorted(gpus)
    if size >= 10_000:
        count = size // 10_000
        return tuple([0] * count + gpus[:-count]) if gpus.count(10_000) >= count else None
    for index, free in enumerate(gpus):
        if free >= size:
            gpus[index] -= size
            return tuple(sorted(gpus))
    return None if size else tuple(gpus)


def some_order_strands(nodes, replicas):
    """Try every order of arrival, and every node that Ray could choose.

    A node is (name, GPUs, CPU, RAM) and a replica (GPU, CPU, RAM, the names of its nodes).
    """
    start = tuple((name, (10_000,) * gpus, cpu, ram) for name, gpus, cpu, ram in nodes)
    todo, seen = [(start, tuple(sorted(replicas)))], set()
    while todo:
        free, waiting = todo.pop()
        for replica in set(waiting):
            gpu, cpu, ram, allowed = replica
            at = waiting.index(replica)
            outcomes = [
                tuple(sorted((*free[:i], (name, left, c - cpu, r - ram), *free[i + 1 :])))
                for i, (name, gpus, c, r) in enumerate(free)
                if name in allowed and c >= cpu and r >= ram
                if (left := place_on(gpus, gpu)) is not None
            ]
            if not outcomes:
                return True
            states = {(outcome, waiting[:at] + waiting[at + 1 :]) for outcome in outcomes} - seen
            seen |= states
            todo += states
    return False


def matches(node, selector):
    return all(
        (node.labels.get(key) in rule.strip("!").removeprefix("in(")[:-1].split(","))
        != rule.startswith("!")
        for key, rule in selector.items()
    )


def as_ray_sees(cluster, deployment):
    options = deployment.actor_options()
    allowed = [
        i for i, n in enumerate(cluster.nodes) if matches(n, options.get("label_selector", {}))
    ]
    gpu, cpu = (int(options.get(key, 0) * 10_000) for key in ("num_gpus", "num_cpus"))
    return gpu, cpu, options.get("memory", 0), tuple(allowed)


def random_cluster(rng):
    nodes = []
    for index in range(rng.randint(1, 4)):
        gpus, gib = rng.choice([(0, 0), (1, 24), (1, 24), (2, 24), (1, 80), (4, 80)])
        labels = {NODE_ID_LABEL: f"n{index}", "ray.io/accelerator-type": rng.choice("AB")}
        nodes.append(Node(rng.choice([2, 8, 32]), 64 * GIB, gpus, gib * GIB, labels))
    return Cluster(tuple(nodes))
