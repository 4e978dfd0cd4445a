"""Any transformers causal LM as a Runner.

Most models hand their attention to the shared KV pool through `AttentionInterface`, and batch. That
is used only if the config allows it and a trial at load matches the model's own forward pass.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from deployments.backends.hf.fused_decoder import FusedDecoder, can_fuse
from deployments.backends.hf.unbatched_runner import UnbatchedRunner
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk, LoadedModel, Runner
from deployments.engine.loop import BatchingEngine
from deployments.model_info import TextInfo
from deployments.sources import Source
from deployments.specs import Share, TextSpec
from deployments.tokenization.hf import HfTokenizer
from deployments.torch_runtime.packed_linear import pack_linears
from deployments.torch_runtime.paged_kv import Batch, PagedRunner
from deployments.torch_runtime.quantization import Int8Linear

logger = logging.getLogger(__name__)

SHARED_ATTENTION = "fleetserve"
_TRIAL_TOKENS = 8


def load(spec: TextSpec, share: Share) -> LoadedModel:
    folder = Source.of(spec).fetch()
    tokenizer = HfTokenizer.load(folder, spec.trust_remote_code)
    model = load_pretrained(AutoModelForCausalLM, folder, spec, share)
    config = model.config.get_text_config()
    info = TextInfo(
        n_layer=getattr(config, "num_hidden_layers", None),
        n_head=getattr(config, "num_attention_heads", None),
        n_embd=getattr(config, "hidden_size", None),
        parameters=model.parameter_count,
    )
    runner = build_runner(model, share)
    return LoadedModel(BatchingEngine(runner, tokenizer, share), tokenizer, runner.vocab_size, info)


def build_runner(model: Any, share: Share) -> Runner:
    """The fastest runner that computes this model exactly. It takes the model over."""
    trial = Trial(model)
    obstacle = config_obstacle(model, share.max_context)
    if obstacle is None:
        own_attention = model.config._attn_implementation
        model.set_attn_implementation(SHARED_ATTENTION)
        runner = partial(PagedRunner, vocab_size=trial.vocab_size, device=model.device)
        forward: Callable[[Batch], Tensor] = partial(forward_batch, model)
        with _uncalled_linears(model) as uncalled:
            obstacle = trial.run(runner(forward, kv_tokens=2 * _TRIAL_TOKENS))
        if obstacle is None:
            pack_linears(model, skip=uncalled)  # the model reads those layers' weights itself
            if can_fuse(model):
                fused = FusedDecoder(model)
                if fault := trial.run(runner(fused, kv_tokens=2 * _TRIAL_TOKENS)):
                    logger.warning("This model's layers are not fused: %s", fault)
                else:
                    forward = fused
            return runner(forward, kv_tokens=share.kv_tokens)
        model.set_attn_implementation(own_attention)

    logger.warning("This model runs one sequence at a time, on its own cache: %s", obstacle)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
        trial = Trial(model)
    own = UnbatchedRunner(model, trial.vocab_size)
    own.continues_in_chunks = trial.run(own) is None
    own.free(0)
    own.free(1)
    return own


def forward_batch(model: Any, batch: Batch) -> Tensor:
    return model(
        input_ids=batch.token_ids[None],
        position_ids=batch.positions[None],
        logits_to_keep=batch.logit_rows,
        use_cache=False,
        kv_batch=batch,
    ).logits[0]


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    kv_batch: Batch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    extras = attention_mask, *map(options.get, ("softcap", "s_aux", "position_bias"))
    if any(extra is not None for extra in extras):
        raise NotImplementedError("its attention has a cap, sinks or a bias")
    if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
        raise NotImplementedError("its sliding window is known only to its mask")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    window = options.get("sliding_window")
    return kv_batch.attend(module.layer_idx, query, key, value, scaling, window)[None], None


AttentionInterface.register(SHARED_ATTENTION, _attend)


def config_obstacle(model: Any, max_context: int) -> str | None:
    """What rules the shared attention out, of the things that a short trial would not show."""
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention is scaled by the length of its own cache"
    rope = getattr(config, "rope_parameters", None) or {}
    if (
        rope.get("rope_type") == "longrope"
        and max_context > rope["original_max_position_embeddings"]
    ):
        return "its rotary embedding changes with the length; a lower max_context avoids that"
    return None


class Trial:
    """Two short sequences, in interleaved chunks, against the model's plain forward pass."""

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        vocab = model.get_input_embeddings().weight.shape[0]
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocab // 4, vocab // 2, (2, _TRIAL_TOKENS), generator=generator)
        self._tokens = tokens.tolist()
        logits = [model(input_ids=row[None].to(model.device)).logits[0] for row in tokens]
        self._expected = torch.stack(logits).float().cpu()
        exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
        self._tolerance = 1e-4 if exact else 5e-2
        self.vocab_size = self._expected.shape[-1]

    def run(self, runner: Runner) -> str | None:
        """What went wrong, if anything."""
        for start, end in ((0, 4), (4, 7), (7, _TRIAL_TOKENS)):
            chunks = [Chunk(i, start, self._tokens[i][start:end], end - start) for i in (0, 1)]
            expected = self._expected[:, start:end].flatten(0, 1)
            try:
                error = (runner.forward(chunks).cpu() - expected).norm() / expected.norm()
            except Exception as failure:
                return str(failure)
            if not error <= self._tolerance:
                return f"its logits were off by {error:.2%} in a trial"
        return None


@contextmanager
def _uncalled_linears(model: nn.Module) -> Iterator[set[nn.Module]]:
    uncalled: set[nn.Module] = {
        each for each in model.modules() if isinstance(each, nn.Linear | Int8Linear)
    }
    hooks = [each.register_forward_hook(lambda m, *_: uncalled.discard(m)) for each in uncalled]
    try:
        yield uncalled
    finally:
        for hook in hooks:
            hook.remove()
