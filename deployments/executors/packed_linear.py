"""A matrix in the form that the C kernels read, and a pass that gives a torch model such layers."""

from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deployments.executors.quantization import Int4Linear, Int8Linear
from deployments.executors.verify import mismatch, verify
from deployments.executors.weight_memory import Held, WeightMemory
from deployments.executors.weights import FLOAT_FORMATS, Weights, to_int4, to_int8
from deployments.kernels.cpu.build import Kernels, ffi, load_kernels, pointer, why_no_kernels
from deployments.models.formats import GROUP, INT8, INT16
from deployments.protocol.specs import Share
from deployments.sizing.execution import Execution


class Packer:
    """Packs the layers of one model."""

    def __init__(self, kernels: Kernels, dot_products: bool = False) -> None:
        """With `dot_products`, a bfloat16 layer rounds its input to bfloat16 too."""
        self.kernels, self.dot_products = kernels, dot_products
        self.memory = WeightMemory()

    def pack(self, weights: Weights) -> "PackedLinear":
        """Floats and int8 become panels. Blocks stay in rows, and a mapped file where it is."""
        data, name, inputs = weights.data, weights.format.name, weights.inputs
        in_rows = not (weights.is_float or weights.format in (INT8, INT16))
        if weights.is_mapped and data.is_contiguous() and not inputs % GROUP:
            in_rows = True
        elif in_rows:
            data = self.memory.keep(data)
        else:
            if name == "F32" and (narrow := _exactly_in_bfloat16(data)) is not None:
                data, name = narrow, "BF16"
            elif name == "BF16" and self.dot_products:
                name = "BF16_DOT"
            data = self._panels(data)
        bias, scales = (self._by_output(each) for each in (weights.bias, weights.scales))
        order = None if weights.order is None else self.memory.keep(weights.order.int())
        struct = {
            "data": pointer(data),
            "bias": pointer(bias),
            "scales": pointer(scales),
            "order": pointer(order),
            "inputs": inputs,
            "outputs": len(weights.data),
            "row_bytes": data[0].nbytes if in_rows else 0,
            "block_weights": weights.format.weights,
            "format": getattr(self.kernels, name),
        }
        return PackedLinear(self, struct, name, data)

    def _by_output(self, values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return self.memory.keep(pad(values.float(), (0, -len(values) % self.kernels.panel_columns)))

    def _panels(self, matrix: Tensor) -> Tensor:
        """[panel, input, column] in the order of use. In 16 bits, an input is a pair of them."""
        columns, dtype = self.kernels.panel_columns, matrix.dtype
        if any(padding := (0, -matrix.shape[1] % GROUP, 0, -len(matrix) % columns)):
            matrix = pad(matrix, padding)
        if matrix.element_size() == 2:
            matrix = matrix.contiguous().view(torch.int32)
        return self.memory.keep(matrix.unflatten(0, (-1, columns)).transpose(1, 2)).view(dtype)


class PackedLinear(nn.Module):
    """Sums in float32. A row's result does not depend on the other rows, even in rounding."""

    def __init__(self, packer: Packer, struct: dict[str, Any], format: str, data: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = struct["inputs"], struct["outputs"]
        self.weight = torch.empty(0)  # some models read its dtype
        self.struct, self.format, self.data, self.packer = struct, format, data, packer
        self._weights = ffi.new("Weights *", struct)

    def forward(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self.in_features or x.dtype not in FLOAT_FORMATS or not x.is_cpu:
            raise ValueError(f"expected float rows of {self.in_features}, on the CPU")
        y = x.new_empty((*leading, self.out_features), dtype=torch.float32)
        self.multiply(x.float().contiguous(), y)
        return y.to(x.dtype)

    def multiply(self, x: Tensor, y: Tensor, finish: str = "STORE") -> None:
        """Both are contiguous float32. `finish` names what abi.h does with each result."""
        kernels, inputs = self.packer.kernels, self.in_features
        room = x.new_empty(rows := x.numel() // inputs, inputs + -inputs % GROUP)
        arguments = *map(pointer, (x, room, y)), rows, getattr(kernels, finish)
        kernels.linear(self._weights, *arguments, torch.get_num_threads())

    def rows(self, ids: Tensor) -> Tensor:
        """Of float panels, so that a tied embedding needs no copy of its own."""
        columns = self.packer.kernels.panel_columns
        by_column = self.data.unflatten(2, (columns, -1))  # [panel, input, column, 1 or 2]
        return by_column[ids // columns, :, ids % columns].flatten(1)[:, : self.in_features]


def _exactly_in_bfloat16(weight: Tensor) -> Tensor | None:
    """Storing such weights narrow halves the traffic, and changes no bit of the result."""
    bits = weight.detach().view(torch.int32).numpy()
    return None if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF else weight.bfloat16()


def _product_fault(packer: Packer) -> str | None:
    """The formats that a torch model's layers may take, against torch in float64."""
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(50, 2 * GROUP, generator=generator), torch.arange(50.0) / 50
    floats = (Weights.of_floats(weight.to(dtype), bias) for dtype in FLOAT_FORMATS)
    for weights in (*floats, to_int8(weight, bias), to_int4(weight, bias)):
        layer = packer.pack(weights)
        # New rows each time, or a kernel that writes nothing could pass on the last one's result.
        # Every format holds them exactly.
        x = torch.randint(-126, 127, (23, 2 * GROUP), generator=generator).float()
        x[:, ::GROUP] = 127
        expected = x.double() @ weights.floats().double().T + bias
        if fault := mismatch(layer(x), expected, True, f"{layer.format} products"):
            return fault
    return None


@cache
def _verified_products(kernels: Kernels) -> tuple[bool | None, str | None]:
    choices = [True, False] if kernels.has_bfloat16_dot else [False]
    return verify(choices, lambda dot_products: _product_fault(Packer(kernels, dot_products)))


def why_no_products() -> str | None:
    """Why no model can run on the C kernels on this machine, if so."""
    if not (kernels := load_kernels()):
        return why_no_kernels()
    dot_products, fault = _verified_products(kernels)
    return fault if dot_products is None else None


def kernel_obstacle(share: Share) -> str | None:
    """The same, if a replica with this share would use them. Asking compiles them."""
    return why_no_products() if (share.device, share.kernels) == ("cpu", "auto") else None


def new_packer(dtype: torch.dtype) -> Packer:
    """For a model in this dtype, once `why_no_products` has found nothing."""
    kernels = load_kernels()
    return Packer(kernels, dtype is torch.bfloat16 and bool(_verified_products(kernels)[0]))


def pack_if_chosen(
    model: nn.Module, execution: Execution, run: Callable[[], object] | None = None
) -> Execution:
    """Packs a torch model if its products are to be the C kernels'. Says what came of it."""
    if execution.products == "c" and not pack_model(model, getattr(torch, execution.dtype), run):
        return execution.because("the C kernels take none of its linear layers", products="torch")
    return execution


def pack_model(
    model: nn.Module, dtype: torch.dtype, run: Callable[[], object] | None = None
) -> bool:
    """Replaces its plain and quantised linear layers. Returns whether it has any packed ones.

    With `run`, only those that it calls: a model may read the others' weights itself. A head that
    is tied to the embedding becomes a second copy of it.
    """
    skip, packer = _uncalled(model, run) if run else (), new_packer(dtype)
    modules = model.named_modules(remove_duplicate=False)
    names = [name for name, module in modules if module not in skip and _can_pack(module)]
    for name in names:  # each is freed once it is replaced
        linear = model.get_submodule(name)
        if isinstance(linear, Int8Linear | Int4Linear):
            packed, own_dtype = packer.pack(linear.weights()), linear.dtype
        elif isinstance(linear, nn.Linear):
            bias = None if linear.bias is None else linear.bias.data
            packed = packer.pack(Weights.of_floats(linear.weight.data, bias))
            own_dtype = linear.weight.dtype
        else:  # its parent is shared, and it is packed already
            continue
        packed.weight = packed.weight.to(own_dtype)
        model.set_submodule(name, packed)
    # One tensor left in a mapped checkpoint would keep all of the file in the process's memory.
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
    return any(isinstance(each, PackedLinear) for each in model.modules())


def held_by(model: nn.Module) -> Iterator[Held]:
    """A torch model's weights, packed or not."""
    yield from model.parameters()
    yield from model.buffers()
    yield from {each.packer.memory for each in model.modules() if isinstance(each, PackedLinear)}


def _uncalled(model: nn.Module, run: Callable[[], object]) -> Collection[nn.Module]:
    uncalled = {each for each in model.modules() if _can_pack(each)}
    hooks = [each.register_forward_hook(lambda m, *_: uncalled.discard(m)) for each in uncalled]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return uncalled


def _can_pack(module: nn.Module) -> bool:
    if isinstance(module, Int8Linear | Int4Linear):
        return module.codes.is_cpu
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return False  # not linear, or a library's own kind
    return module.weight.is_cpu and module.weight.dtype in FLOAT_FORMATS
