"""One forward pass over a padded batch on ONNX Runtime, for cross-encoders and embedding models.

It runs a ready file, or an export that is made on first use and checked against transformers.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn

from deployments.backends.hf.score import padded_tensors
from deployments.backends.onnx.export import exported_file, prebuilt_file, save, trace
from deployments.backends.onnx.session import (
    NUMPY_TYPES,
    choose_providers,
    open_session,
    run_options,
)
from deployments.engine.step_health import StepHealth
from deployments.errors import LoadError
from deployments.protocol.specs import BaseSpec, Share
from deployments.scoring.batcher import Batcher, Input, Result
from deployments.scoring.inputs import pad
from deployments.scoring.schedule import BATCH_LIMITS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncoderTask(Generic[Input, Result]):
    auto_class: Any
    outputs: Sequence[str]  # its name in transformers, then other names that files give it
    other_kind: str  # what a file without that output probably is
    is_valid_shape: Callable[[tuple[int, ...]], bool]  # of one row's output
    read: Callable[[Tensor, Sequence[Input]], Iterable[Result]]
    pad_id: int
    examples: Sequence[Input]  # of different lengths
    prepare: Callable[[Any], None]  # before the model first runs
    before_export: Callable[[Any], None] = lambda model: None  # after it has run the examples


def load_batcher(
    spec: BaseSpec, share: Share, task: EncoderTask[Input, Result]
) -> Batcher[Input, Result]:
    providers = choose_providers(spec.providers, share)

    def open_file(path: Path) -> _Session[Input, Result]:
        return _Session(open_session(path, providers, share), task)

    def export(model: Any, path: Path) -> None:
        task.prepare(model)
        inputs = padded_tensors(task.examples, task.pad_id, model.device)
        module = _OneOutput(model, list(inputs), task.outputs[0])
        expected = task.read(module(*inputs.values()), task.examples)
        task.before_export(model)
        free = {name: (x, {0: "rows", 1: "width"}) for name, x in inputs.items()}
        save(trace(module, free, task.outputs[:1]), path)
        # One at a time: a shape that the exporter did not see.
        if not open_file(path).gives_alone(expected, share):
            raise LoadError(f"onnx cannot run {spec.source}: the export's results are off")

    limits = BATCH_LIMITS[share.device]
    if path := prebuilt_file(spec):
        forward = open_file(path)
        if not forward.gives_alone(forward(task.examples), share):
            # Dynamic int8 does this: it has one scale for a whole batch.
            logger.warning("This ONNX file runs one input at a time: batching alters its results")
            limits = replace(limits, rows=1)
    else:
        forward = open_file(exported_file(spec, share, task.auto_class, export))
    return Batcher(forward, limits, StepHealth(share.device))


class _Session(Generic[Input, Result]):
    def __init__(self, session: Any, task: EncoderTask[Input, Result]) -> None:
        self._session = session
        self._task = task
        self._types = {each.name: NUMPY_TYPES.get(each.type) for each in session.get_inputs()}
        needed = pad(task.examples, task.pad_id).keys()
        if missing := sorted(needed - self._types.keys()):
            raise LoadError(f"the ONNX file has no input {missing[0]}")
        if unknown := sorted(self._types.keys() - needed - {"token_type_ids"}):
            raise LoadError(f"the ONNX file takes an unknown input, {unknown[0]}")
        self._outputs = [each.name for each in session.get_outputs() if each.name in task.outputs]
        if not self._outputs:
            raise LoadError(
                f"the ONNX file has no output {task.outputs[0]}. Is it {task.other_kind}?"
            )
        try:
            shape = tuple(self._run(task.examples).shape)
        except Exception as error:
            raise LoadError(f"the ONNX file failed an example batch: {error}") from error
        if shape[:1] != (len(task.examples),) or not task.is_valid_shape(shape[1:]):
            name, rows = self._outputs[0], len(task.examples)
            raise LoadError(f"the ONNX file gave {name} of shape {shape} for {rows} inputs")

    def __call__(self, batch: Sequence[Input]) -> Iterable[Result]:
        return self._task.read(self._run(batch), batch)

    def gives_alone(self, expected: Iterable[Any], share: Share) -> bool:
        """Whether each example, in a batch of its own, gets its result."""
        # A GPU multiplies float32 with 10 bits of mantissa.
        tolerance = 1e-4 if (share.device, share.dtype) == ("cpu", "float32") else 5e-2
        alone: list[Any] = [result for row in self._task.examples for result in self([row])]
        return np.allclose(alone, list(expected), atol=tolerance)

    def _run(self, batch: Sequence[Input]) -> Tensor:
        inputs = pad(batch, self._task.pad_id)
        inputs.setdefault("token_type_ids", 0 * inputs["input_ids"])
        feed = {name: inputs[name].astype(kind, copy=False) for name, kind in self._types.items()}
        with run_options() as options:
            return torch.from_numpy(self._session.run(self._outputs[:1], feed, options)[0])


class _OneOutput(nn.Module):
    def __init__(self, model: Any, input_names: list[str], output_name: str) -> None:
        super().__init__()
        self.model = model
        self._input_names = input_names
        self._output_name = output_name

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._input_names, inputs, strict=True)))[self._output_name]
