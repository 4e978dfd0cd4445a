"""Opens a transformers checkpoint for our executors, if its family has a description."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from deployments.backends.hf.descriptor import DESCRIPTOR
from deployments.backends.hf.weights import load_pretrained, read_headers
from deployments.errors import LoadError
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.executors.described import pooled_model
from deployments.executors.packed_linear import kernel_obstacle
from deployments.executors.pooled import PooledModel
from deployments.files.adapters import ADAPTER_FOLDER, with_adapter_apart
from deployments.files.quantized_config import read_scheme
from deployments.files.stored_tensors import StoredTensors, is_harmless
from deployments.files.tensor_headers import has_shape
from deployments.models.description import Description, Head, Inexact, require, stored_shapes
from deployments.models.registry import describe, own_name
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.execution import Execution
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.sizing.tower_shape import FLOATS

Built = TypeVar("Built")


def planned_execution(spec: ModelSpec, share: Share) -> tuple[Execution, ModelShape]:
    """What the plan chose, now that it is known whether this machine has the C kernels."""
    shape = read_shape(spec)
    return DESCRIPTOR.execution(spec, shape, share, kernel_obstacle(share)), shape


def load_described(
    build: Callable[[Checkpoint], Built],
    head: Head,
    auto_class: Any,
    folder: Path,
    spec: ModelSpec,
    shape: ModelShape,
    share: Share,
) -> Built:
    """What `build` makes of the checkpoint. Raises Inexact if only transformers can run it.

    Safetensors that match the description are read as they are. transformers reads any other
    files: it merges an adapter, knows older names, and says what is wrong with damaged ones.
    """
    folder = with_adapter_apart(folder)
    stored, quantization = read_headers(folder, spec), shape.config.get("quantization_config")
    names = {own_name(name): name for name in stored.infos}
    infos = {own: stored.infos[name] for own, name in names.items()}
    description = describe(shape.whole_config, infos).with_head(head)
    files = {*stored.files.values()}
    is_readable = quantization or all(name.endswith(".safetensors") for name in files)
    has_adapter = (folder / ADAPTER_FOLDER).is_dir()
    is_plain = is_readable and len(names) == len(stored.infos) and not has_adapter
    if not is_plain or not (quantization or _matches(description, stored, names, shape)):
        model = load_pretrained(auto_class, folder, spec, share, quantizes=False)
        checkpoint = from_modules(model, head, share, spec)
        del model
        return build(checkpoint)
    scheme = read_scheme(quantization) if quantization and shape.quant_method != "mxfp4" else None
    tensors = {name: t for file in files for name, t in read_file(stored, file).items()}
    reader = TensorReader(tensors, str(stored.source), names, scheme)
    scheme_wanted = None if quantization else spec.quantization
    built = build(Checkpoint(description, reader, getattr(torch, share.dtype), scheme_wanted))
    if quantization:
        unread = [n for n in reader.unread if not own_name(n).startswith(description.unused)]
        stored.check_unused(unread, shape.whole_config, head == "lm")
    return built


def load_pooled(
    build: Callable[[Checkpoint, PooledModel], Built],
    head: Head,
    auto_class: Any,
    folder: Path,
    spec: ModelSpec,
    share: Share,
) -> tuple[Built | None, Execution]:
    """What `build` makes of the model without its head, or None if it is for transformers."""
    execution, shape = planned_execution(spec, share)

    def verify_and_build(checkpoint: Checkpoint) -> tuple[Built, Execution]:
        model, lost = pooled_model(checkpoint, share, execution, spec.source)
        return build(checkpoint, model), execution.because(lost)

    if not execution.is_described:
        return None, execution
    try:
        return load_described(verify_and_build, head, auto_class, folder, spec, shape, share)
    except Inexact as reason:
        return None, execution.on_modules(str(reason)).because(None, attention="torch")


def from_modules(model: Any, head: Head, share: Share, spec: ModelSpec | None = None) -> Checkpoint:
    """The weights of a float model that transformers holds. Raises Inexact."""
    tensors = {own_name(name): tensor for name, tensor in model.state_dict().items()}
    embedding = model.get_input_embeddings().weight
    if (own_head := tensors.get("lm_head.weight")) is not None and own_head.equal(embedding):
        del tensors["lm_head.weight"]
    config = model.config.to_dict() | {"tie_word_embeddings": "lm_head.weight" not in tensors}
    description = describe(config, tensors).with_head(head)
    wanted = stored_shapes(description)
    for name, tensor in tensors.items():
        is_spare = is_harmless(name, {}, head == "lm") or name.startswith(description.unused)
        require(name in wanted or is_spare, f"transformers gives it {name}")
        require(has_shape(tensor.shape, wanted.get(name, tensor.shape)), f"its {name} is reshaped")
    require(wanted.keys() <= tensors.keys(), "transformers has other names for its tensors")
    reader = TensorReader(tensors, spec.source if spec else type(model).__name__)
    return Checkpoint(
        description, reader, getattr(torch, share.dtype), spec.quantization if spec else None
    )


def _matches(
    description: Description, stored: StoredTensors, names: Mapping[str, str], shape: ModelShape
) -> bool:
    wanted, generates = stored_shapes(description), description.lm_head is not None
    config = shape.whole_config
    for own, name in names.items():
        info = stored.infos[name]
        if own in wanted:
            if info.dtype not in FLOATS or not has_shape(info.shape, wanted[own]):
                return False
        elif not own.startswith(description.unused) and not is_harmless(name, config, generates):
            return False
    return wanted.keys() <= names.keys()


def read_file(stored: StoredTensors, file: str) -> dict[str, Tensor]:
    """Mapped, so that only what is copied takes memory."""
    path = stored.source.fetch_file(file)
    try:
        if file.endswith(".safetensors"):
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=True)  # as early AWQ was published
    except (SafetensorError, RuntimeError, UnpicklingError) as error:
        raise LoadError(f"{file} in {stored.source} is damaged: {error}") from error
