"""Rerankers of every family, behind the shared batcher."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from deployments.backends.hf.described import load_pooled
from deployments.backends.hf.grouped_attention import avoid_scores
from deployments.backends.hf.kalm import Kalm
from deployments.backends.hf.split_batcher import unpadded_batcher
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.step_health import StepHealth
from deployments.executors.checkpoint import Checkpoint as Described
from deployments.executors.packed_linear import held_by, pack_if_chosen
from deployments.executors.pooled import LabelHead, PooledModel
from deployments.models.description import Head, require
from deployments.protocol.budgets import KALM_CACHE_BYTES
from deployments.protocol.specs import RerankerSpec, Share
from deployments.scoring.batcher import Batcher
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.formats import KalmFormat, PairFormat, Qwen3Format
from deployments.scoring.inputs import Encoded, EncodedPair, pad
from deployments.scoring.interfaces import Scorer
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.scoring.scorer import BatchingScorer

Margins = Callable[[Sequence[EncodedPair]], list[float]]
Weights = Callable[[], Iterable[object]]

# Their heads read the first token only, and their layers end in `attention.output` and an MLP.
_BERT_LAYOUTS = frozenset({"bert", "roberta", "xlm-roberta", "camembert", "electra"})


def load(spec: RerankerSpec, share: Share) -> Scorer:
    checkpoint = Checkpoint.fetch(spec, share)
    layout, auto_class = checkpoint.format, _auto_class(checkpoint)
    head: Head = "lm" if auto_class is AutoModelForCausalLM else "classifier"
    files = auto_class, checkpoint.folder, spec, share
    described, execution = load_pooled(partial(_described, layout), head, *files)
    limits, health = BATCH_LIMITS[share.device], StepHealth(share.device)
    if described:
        forward, held = described
        batcher = unpadded_batcher(forward, limits, health, share.device)
    else:
        model = load_pretrained(*files)
        if layout.family != "kalm":  # whose texts are short
            avoid_scores(model, share)
        execution = pack_if_chosen(model.base_model, execution)
        forward, held = _on_modules(model, layout, spec, share)
        batcher = Batcher(forward, limits, health)
    info = replace(checkpoint.info(limits.rows), **execution.info())
    scorer = BatchingScorer(layout, batcher, info, checkpoint.sign)
    scorer.held = held
    return scorer


def _described(
    layout: PairFormat, weights: Described, model: PooledModel
) -> tuple[Margins, Weights]:
    """Of a language head, only the rows for `no` and `yes` are kept."""
    description, pad_id = weights.description, None
    if (head := description.lm_head) and isinstance(layout, Qwen3Format):
        labels = LabelHead.of_tokens(head, [layout.no_id, layout.yes_id], weights)
    else:
        require(description.classifier, "it has no classifier")
        assert description.classifier
        labels = LabelHead.of(description.classifier, weights)
        pad_id = None if isinstance(layout, Qwen3Format) else layout.pad_id
    return lambda pairs: read_margins(labels.logits(model, pairs, pad_id)), model.held


def _on_modules(
    model: Any, layout: PairFormat, spec: RerankerSpec, share: Share
) -> tuple[Margins, Weights]:
    if isinstance(layout, KalmFormat):
        kalm = Kalm(model, layout, spec.encoder_chunk_size, share.kv_bytes or KALM_CACHE_BYTES)
        return kalm, lambda: [*held_by(model), *kalm.cached_states()]
    if isinstance(layout, Qwen3Format):
        return YesNoDecoder(model, layout), partial(held_by, model)
    return CrossEncoder(model, layout.pad_id), partial(held_by, model)


def _auto_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.format.family == "kalm":
        return AutoModelForSeq2SeqLM
    if checkpoint.format.family == "qwen3" and not checkpoint.is_classifier:
        return AutoModelForCausalLM
    return AutoModelForSequenceClassification


def padded_tensors(batch: Sequence[Encoded], pad_id: int, device: Any) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x).to(device) for name, x in pad(batch, pad_id).items()}


def read_margins(logits: Tensor) -> list[float]:
    """[pairs, 1] is the margin already; [pairs, 2] is no and yes."""
    logits = logits.float()
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


class CrossEncoder:
    def __init__(self, model: Any, pad_id: int) -> None:
        self._model = model
        self._pad_id = pad_id
        prepare_for_batches(model, pad_id)
        skip_unread_tokens(model)

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[EncodedPair]) -> list[float]:
        inputs = padded_tensors(pairs, self._pad_id, self._model.device)
        return read_margins(self._model(**inputs).logits)


def prepare_for_batches(model: Any, pad_id: int) -> None:
    """A decoder's head looks for each pair's last token, so it must know the padding."""
    model.config.get_text_config().pad_token_id = pad_id
    model.config.use_cache = False


def skip_unread_tokens(model: Any) -> None:
    """After the last attention only the first token matters, which saves most of that layer."""
    if model.config.model_type in _BERT_LAYOUTS and not model.config.chunk_size_feed_forward:
        output = model.base_model.encoder.layer[-1].attention.output
        output.register_forward_pre_hook(_keep_first_token)


def _keep_first_token(_: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(state[:, :1].contiguous() for state in states)


class YesNoDecoder:
    """A causal model, of whose head only the rows for `no` and `yes` are kept."""

    def __init__(self, model: Any, layout: Qwen3Format) -> None:
        self._model = model
        self._pad_id = layout.pad_id
        head, rows = model.get_output_embeddings(), [layout.no_id, layout.yes_id]
        self._classifier: nn.Linear | None = None
        if head is None:
            self._classifier = _float32_rows(model.score, list(range(model.config.num_labels)))
        else:
            # Left in the model, whose forward pass may scale or cap the logits.
            model.set_output_embeddings(_float32_rows(head, rows))

    @torch.inference_mode()
    def __call__(self, pairs: Sequence[EncodedPair]) -> list[float]:
        ids = torch.from_numpy(pad(pairs, self._pad_id)["input_ids"]).to(self._model.device)
        last = range(len(pairs)), [len(pair.ids) - 1 for pair in pairs]
        # No mask: padding is on the right, where a causal model does not look.
        if self._classifier is None:
            return read_margins(self._model(input_ids=ids, use_cache=False).logits[last])
        states = self._model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        return read_margins(self._classifier(states[last]))


def _float32_rows(head: Any, rows: list[int]) -> nn.Linear:
    """Margins in 16 bits would often tie."""
    kept = nn.Linear(head.in_features, len(rows), bias=False, device="meta")
    kept.weight = nn.Parameter(head.weight[rows].float())
    if head.bias is not None:
        kept.bias = nn.Parameter(head.bias[rows].float())
    kept.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return kept.requires_grad_(False)
