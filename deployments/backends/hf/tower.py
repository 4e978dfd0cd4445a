"""Loads the vision tower of a transformers checkpoint. Without it, the model still serves text."""

import logging
from pathlib import Path

import torch

from deployments.backends.hf.described import read_file
from deployments.backends.hf.weights import read_headers
from deployments.engine.interfaces import Tokenizer
from deployments.errors import LoadError
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.files.adapters import with_adapter_apart
from deployments.models.description import Inexact
from deployments.models.registry import own_name
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.execution import Execution
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import ON_MODULES
from deployments.sizing.tower_shape import TOWER_TENSOR
from deployments.sizing.vision import why_blind
from deployments.vision.loading import LoadedVision, load_vision

logger = logging.getLogger(__name__)


def load_tower(
    folder: Path,
    spec: TextSpec,
    shape: ModelShape,
    share: Share,
    execution: Execution,
    tokenizer: Tokenizer,
) -> tuple[LoadedVision | None, str | None]:
    """The tower, or else why there is none. `execution` is how the language model runs."""
    if reason := why_blind(spec, shape, share) or (not execution.is_described and ON_MODULES):
        return None, reason
    assert shape.tower and shape.tower.description and shape.description
    stored = read_headers(with_adapter_apart(folder), spec)
    names = {own_name(name): name for name in stored.infos if TOWER_TENSOR.match(name)}
    files = {stored.files[name] for name in names.values()}
    tensors = {name: tensor for file in files for name, tensor in read_file(stored, file).items()}
    reader = TensorReader(tensors, "its files", names)
    checkpoint = Checkpoint(shape.description, reader, getattr(torch, share.dtype))
    model = checkpoint, folder, shape.whole_config, tokenizer
    try:
        return load_vision(shape.tower.description, *model, share, execution.layers == "c"), None
    except (Inexact, LoadError) as error:
        logger.warning("%s is served as text only, because %s", spec.source, error)
        return None, str(error)
