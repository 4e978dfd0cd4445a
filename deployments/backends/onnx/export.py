"""Turns a transformers checkpoint into a cached ONNX file, and that into int8 or int4."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from deployments.backends.hf.weights import check_pretrained, load_pretrained
from deployments.errors import LoadError
from deployments.executors.quantization import linear_weight
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
from deployments.models.formats import GROUP
from deployments.protocol.specs import BaseSpec, Share
from deployments.sizing.hardware import return_freed_memory

OPSET = 23
_VERSION = 1
_FILE = "model.onnx"
_BITS = {"int8": 8, "int4": 4}
# Multiply in int8. Each block of each row of activations gets a scale of its own.
_INT8_ARITHMETIC = 4


def prebuilt_file(spec: BaseSpec) -> Path | None:
    """The source's own ONNX file, if that is the form its weights come in."""
    source = Source.of(spec)
    folder = source.fetch()
    name = source.weight_files(source.list_files())[0]
    if not name.endswith(".onnx"):
        return None
    if spec.quantization:
        raise LoadError(f"{name} is used as it is. Remove `quantization`, or name a quantised file")
    return folder / name


def exported_file(
    spec: BaseSpec, share: Share, auto_class: Any, export: Callable[[Any, Path], None]
) -> Path:
    """The file that `export(model, path)` wrote, now or earlier, quantised as the spec asks."""
    if share.dtype == "bfloat16":
        raise LoadError("onnx runs float32 and float16, not bfloat16")
    if spec.quantization and spec.quantization not in _BITS:
        raise LoadError(f"onnx has int8 and int4, not {spec.quantization}")
    source = Source.of(spec)
    settings = {"head": auto_class.__name__, "dtype": share.dtype}

    def write_floats(folder: Path) -> None:
        plain = spec.model_copy(update={"quantization": None})
        model = load_pretrained(auto_class, source.fetch(), plain, replace(share, device="cpu"))
        if model.is_quantized:
            raise LoadError(f"{spec.source} is quantised already, and cannot be exported")
        export(model, folder / _FILE)

    def write_integers(folder: Path) -> None:
        graph = ir.load(floats)
        _quantize(graph, _BITS[str(spec.quantization)])
        save(graph, folder / _FILE)

    check_pretrained(auto_class, source.fetch(), spec)  # an export does not show what it dropped
    path = floats = cached_artifact(source, "onnx", _VERSION, settings, write_floats) / _FILE
    if spec.quantization:
        settings["quantization"] = spec.quantization
        path = cached_artifact(source, "onnx", _VERSION, settings, write_integers) / _FILE
    return_freed_memory()
    return path


def trace(
    module: nn.Module, inputs: Mapping[str, tuple[Tensor, dict[int, str]]], outputs: Sequence[str]
) -> Any:
    """The graph of `module(*inputs)`. An input is an example and the names of its free axes."""
    for name in [name for name, _ in module.named_modules()]:
        layer = module.get_submodule(name)
        if linear_weight(layer) is not None:
            module.set_submodule(name, _MatMul(layer))
        elif norm := _standard_rms_norm(layer):
            module.set_submodule(name, norm)
    examples, axes = zip(*inputs.values(), strict=True)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module.eval(),
                examples,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=(axes,),
                opset_version=OPSET,
                optimize=False,  # ONNX Runtime does the same at load, many times faster
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LoadError(f"torch.onnx cannot export it, so use transformers: {cause}") from error
    assert program is not None
    return program.model


def save(model: Any, path: Path) -> None:
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which outweigh the graph
    RemoveUnusedNodesPass()(model)
    ir.save(model, path, external_data=f"{path.name}_data")


class _MatMul(nn.Module):
    """A linear layer that exports as one MatMul by a constant, ready to be packed or quantised."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight = linear_weight(linear)
        assert weight is not None
        self.columns = nn.Parameter(weight.T.contiguous(), requires_grad=False)  # [in, out]
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.columns.shape[1])
        out = torch.onnx.ops.symbolic("MatMul", (x, self.columns), dtype=x.dtype, shape=shape)
        return out if self.bias is None else out + self.bias


@torch.no_grad()
def _standard_rms_norm(layer: Any) -> nn.RMSNorm | None:
    """torch's equal of a model's own RMS norm: it exports as one operator in place of seven."""
    weight, epsilon = getattr(layer, "weight", None), getattr(layer, "variance_epsilon", None)
    if not type(layer).__name__.endswith("RMSNorm") or weight is None or epsilon is None:
        return None
    norm = nn.RMSNorm(weight.shape, epsilon)
    norm.weight = weight
    x = torch.linspace(-1, 2, weight.numel()).view_as(weight).to(weight)
    return norm if torch.allclose(norm(x), layer(x), rtol=2e-3) else None


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of torchvision's absence and of its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _quantize(model: Any, bits: int) -> None:
    """Turn each linear layer into a MatMulNBits. An output head is never coarser than int8."""
    model.opset_imports["com.microsoft"] = 1
    for node in list(model.graph):
        weight = node.inputs[1] if node.op_type == "MatMul" else None
        if weight is None or not weight.name.endswith(".columns") or min(weight.shape) < GROUP:
            continue
        width = 8 if weight.name.endswith("head.columns") else bits
        arrays = _block_quantizer(width).qbits_block_quant(weight.const_value.numpy())
        parts = [
            ir.val(f"{node.name}.{name}", const_value=ir.tensor(array))
            for name, array in zip(("codes", "scales", "zero_points"), arrays, strict=True)
        ]
        for part in parts:
            model.graph.register_initializer(part)
        sizes = {"K": weight.shape[0], "N": weight.shape[1], "bits": width, "block_size": GROUP}
        product = ir.node(
            "MatMulNBits",
            [node.inputs[0], *parts],
            sizes | {"accuracy_level": _INT8_ARITHMETIC},
            domain="com.microsoft",
        )
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], [product], node.outputs, product.outputs
        )


def _block_quantizer(bits: int) -> Any:
    # The module calls logging.basicConfig, which leaves a root logger that has a handler alone.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as nbits
    finally:
        logging.root.removeHandler(placeholder)
    config = nbits.DefaultWeightOnlyQuantConfig(block_size=GROUP, is_symmetric=False, bits=bits)
    return nbits.DefaultWeightOnlyQuantizer(config)
