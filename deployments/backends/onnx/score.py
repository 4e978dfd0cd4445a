"""Cross-encoders on ONNX Runtime, from a ready file or from an export made on first use."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from deployments.backends.hf.score import read_margins, skip_unread_tokens
from deployments.backends.onnx.export import exported_file, prebuilt_file, save, trace
from deployments.backends.onnx.session import NUMPY_TYPES, choose_providers, open_session
from deployments.errors import LoadError
from deployments.protocol import ScoreRequest
from deployments.scoring.batcher import BatchingScorer, pad
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.interfaces import EncodedPair, Scorer
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.specs import RerankerSpec, Share

logger = logging.getLogger(__name__)

_TRIAL_TEXTS = [("tea", "Green tea"), ("Where is it?", "A longer document, to pad the first.")]


def load(spec: RerankerSpec, share: Share) -> Scorer:
    providers = choose_providers(spec.providers, share)
    checkpoint = Checkpoint.fetch(spec, share)
    layout = checkpoint.format
    if layout.family != "cross_encoder":
        raise LoadError(f"onnx runs cross-encoders, not {layout.family}. Use transformers")
    trial = list(layout.encode_lazily(ScoreRequest(_TRIAL_TEXTS)))

    def open_file(path: Path) -> OnnxCrossEncoder:
        return OnnxCrossEncoder(open_session(path, providers, share), layout.pad_id, trial)

    def export(model: Any, path: Path) -> None:
        inputs = {name: torch.from_numpy(x) for name, x in pad(trial, layout.pad_id).items()}
        expected = read_margins(model(**inputs).logits)
        skip_unread_tokens(model)
        free = {name: (x, {0: "pairs", 1: "width"}) for name, x in inputs.items()}
        save(trace(_Logits(model, list(inputs)), free, ["logits"]), path)
        # One at a time: a shape that the exporter did not see.
        if not open_file(path).gives_alone(trial, expected, share):
            raise LoadError(f"onnx cannot run {spec.source}: the export's margins are off")

    limits = BATCH_LIMITS[share.device]
    if path := prebuilt_file(spec):
        forward = open_file(path)
        if not forward.gives_alone(trial, forward(trial), share):
            # Dynamic int8 does this: it has one scale for a whole batch.
            logger.warning("This ONNX file scores one pair at a time: batching alters its margins")
            limits = replace(limits, pairs=1)
    else:
        forward = open_file(exported_file(spec, share, AutoModelForSequenceClassification, export))
    return BatchingScorer(layout, forward, limits, checkpoint.info(limits.pairs))


class OnnxCrossEncoder:
    def __init__(self, session: Any, pad_id: int, trial: Sequence[EncodedPair]) -> None:
        self._session = session
        self._pad_id = pad_id
        self._types = {each.name: NUMPY_TYPES.get(each.type) for each in session.get_inputs()}
        needed = pad(trial, pad_id).keys()
        if missing := sorted(needed - self._types.keys()):
            raise LoadError(f"the ONNX file has no input {missing[0]}")
        if unknown := sorted(self._types.keys() - needed - {"token_type_ids"}):
            raise LoadError(f"the ONNX file takes an unknown input, {unknown[0]}")
        if "logits" not in {each.name for each in session.get_outputs()}:
            raise LoadError("the ONNX file has no output logits. Is it an embedding model?")
        try:
            shape = tuple(self._logits(trial).shape)
        except Exception as error:
            raise LoadError(f"the ONNX file failed a trial batch: {error}") from error
        if shape not in ((len(trial), 1), (len(trial), 2)):
            raise LoadError(f"the ONNX file gave logits of shape {shape} for {len(trial)} pairs")

    def __call__(self, pairs: Sequence[EncodedPair]) -> list[float]:
        return read_margins(self._logits(pairs))

    def gives_alone(self, pairs: Sequence[EncodedPair], margins: list[float], share: Share) -> bool:
        """Whether each pair, in a batch of its own, gets its margin."""
        # A GPU multiplies float32 with 10 bits of mantissa.
        tolerance = 1e-4 if (share.device, share.dtype) == ("cpu", "float32") else 5e-2
        alone = [self([pair])[0] for pair in pairs]
        return all(abs(a - b) <= tolerance for a, b in zip(alone, margins, strict=True))

    def _logits(self, pairs: Sequence[EncodedPair]) -> Tensor:
        inputs = pad(pairs, self._pad_id)
        inputs.setdefault("token_type_ids", 0 * inputs["input_ids"])
        feed = {name: inputs[name].astype(kind, copy=False) for name, kind in self._types.items()}
        return torch.from_numpy(self._session.run(["logits"], feed)[0])


class _Logits(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._names = names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self._names, inputs, strict=True))).logits
