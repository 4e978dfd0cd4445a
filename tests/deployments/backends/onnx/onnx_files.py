"""ONNX files as other tools publish them, made without Fleetserve's exporter."""

import warnings

import onnx
import torch
from onnx import TensorProto, helper
from transformers import DynamicCache


class _WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        input_ids, attention_mask, position_ids, *past = inputs
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        output = self.model(input_ids, attention_mask, position_ids, past_key_values=cache)
        return output.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def save_optimum_decoder(model, folder):
    """A Llama with the inputs and outputs of optimum's `text-generation-with-past`."""
    config = model.config
    parts = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 4, config.head_dim) for _ in parts]
    ids, positions, mask = (torch.ones(2, width, dtype=torch.int64) for width in (3, 3, 7))
    free = torch.export.Dim.DYNAMIC
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _WithPast(model).eval(),
            (ids, mask, positions, *past),
            folder / "model.onnx",
            input_names=["input_ids", "attention_mask", "position_ids"]
            + [f"past_key_values.{part}" for part in parts],
            output_names=["logits"] + [f"present.{part}" for part in parts],
            dynamic_shapes=((*[{0: free, 1: free}] * 3, *[{0: free, 2: free}] * len(parts)),),
            external_data=False,
            verbose=False,
        )
    config.save_pretrained(folder)
    return folder


def with_one_scale_per_batch(source, target):
    """Rounds the logits' input as dynamic int8 does, with one scale for the whole tensor."""
    model = onnx.load(source)
    nodes = list(model.graph.node)
    last = max(i for i, node in enumerate(nodes) if node.op_type == "MatMul")
    nodes[last:last] = [
        helper.make_node("DynamicQuantizeLinear", [nodes[last].input[0]], ["q", "s", "z"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["rounded"]),
    ]
    nodes[last + 2].input[0] = "rounded"
    graph = helper.make_graph(
        nodes, "rounded", model.graph.input, model.graph.output, model.graph.initializer
    )
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=10), target)


def save_signature(path, inputs, output="logits"):
    """A graph that has these int64 inputs, and returns the first."""
    graph = helper.make_graph(
        [helper.make_node("Cast", inputs[:1], [output], to=TensorProto.FLOAT)],
        "signature",
        [helper.make_tensor_value_info(name, TensorProto.INT64, ["n", "m"]) for name in inputs],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["n", "m"])],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path
