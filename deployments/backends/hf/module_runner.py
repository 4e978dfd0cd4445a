"""Any transformers causal LM as a Runner, on its own modules.

Most models batch: their attention goes to the shared KV pool, and their recurrent layers keep a
state for each slot. That is used only if the config allows it and it matches the model's own
forward pass at load. The rest run one sequence at a time.
"""

import logging
from functools import partial
from typing import Any

from deployments.backends.hf.batching import config_obstacle
from deployments.backends.hf.recurrent import RecurrentLayers, recurrent_mixers
from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.backends.hf.unbatched_runner import UnbatchedRunner
from deployments.executors.described import Served
from deployments.executors.fast_path import serving_runner
from deployments.executors.packed_linear import held_by, pack_if_chosen
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.states import HybridRunner
from deployments.executors.verify import Reference, fault_of
from deployments.protocol.specs import Share
from deployments.sizing.execution import Execution
from deployments.sizing.model_shape import from_config
from deployments.sizing.torch_memory import snapshot_slots

logger = logging.getLogger(__name__)


def module_runner(model: Any, share: Share, execution: Execution, name: str) -> Served:
    """The fastest runner that computes this model exactly. It takes the model over."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
    reference, mixers = Reference.of_transformers(model, share.max_context), recurrent_mixers(model)
    if obstacle := _obstacle(model, share.max_context):
        return _unbatched(model, execution, reference, obstacle)

    undo = use_shared_attention(model)
    forward: Forward = partial(forward_batch, model, spans_gpus=share.num_gpus > 1)
    if mixers:
        snapshots = snapshot_slots(from_config(model.config.to_dict()), share)
        forward = RecurrentLayers(forward, mixers, share.max_concurrency + snapshots, undo)
    small = PagedRunner(
        forward, reference.vocab_size, reference.tokens, model.device, share.kernels
    )
    check = partial(fault_of, reference.fault, small)
    execution = pack_if_chosen(model, execution, check)
    if obstacle := check():
        undo.close()
        return _unbatched(model, execution, reference, obstacle)
    paged, execution = serving_runner(forward, reference.vocab_size, share, name, execution, model)
    is_hybrid = isinstance(forward, RecurrentLayers)
    runner = HybridRunner(paged, forward, snapshots) if is_hybrid else paged  # type: ignore[arg-type]
    return Served(runner, execution, partial(held_by, model))


def _obstacle(model: Any, max_context: int) -> str | None:
    """Why the model cannot batch, of the things that a short check would not show."""
    if not model.is_backend_compatible() and not recurrent_mixers(model):
        return "its attention cannot be replaced"
    return config_obstacle(model.config.get_text_config().to_dict(), max_context)


def _unbatched(model: Any, execution: Execution, reference: Reference, obstacle: str) -> Served:
    logger.warning("This model runs one sequence at a time, on its own cache: %s", obstacle)
    runner = UnbatchedRunner(model, reference.vocab_size)
    check = partial(fault_of, reference.fault, runner)
    runner.continues_in_chunks = check() is None
    execution = pack_if_chosen(model, execution.because(None, attention="torch"), check)
    return Served(runner, execution, partial(held_by, model), obstacle)
