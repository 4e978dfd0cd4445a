"""Any transformers causal LM as a Runner.

Most models batch: their attention goes to the shared KV pool, and their recurrent layers keep a
state for each slot. That is used only if the config allows it and a trial at load matches the
model's own forward pass. The rest run one sequence at a time.
"""

import logging
from functools import partial
from typing import Any, NamedTuple

from transformers import AutoModelForCausalLM

from deployments.backends.hf.batching import config_obstacle
from deployments.backends.hf.descriptor import snapshot_slots
from deployments.backends.hf.fused_decoder import accelerate_decoder
from deployments.backends.hf.recurrent import HybridRunner, RecurrentLayers, recurrent_mixers
from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.backends.hf.unbatched_runner import UnbatchedRunner
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import LoadedModel, Runner
from deployments.engine.loop import BatchingEngine
from deployments.executors.fast_path import serving_runner
from deployments.executors.packed_linear import pack_model
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.trial import TRIAL_TOKENS, KernelReport, Trial
from deployments.files.sources import Source
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.model_shape import from_config
from deployments.tokenization.hf import HfTokenizer

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    runner: Runner
    kernels: KernelReport
    obstacle: str | None = None  # why it does not batch


def load(spec: TextSpec, share: Share) -> LoadedModel:
    folder = Source.of(spec).fetch()
    tokenizer = HfTokenizer.load(folder, spec.trust_remote_code)
    model = load_pretrained(AutoModelForCausalLM, folder, spec, share)
    config = model.config.get_text_config()
    runner, report, obstacle = choose_runner(model, share, spec.source)
    info = TextInfo(
        n_layer=getattr(config, "num_hidden_layers", None),
        n_head=getattr(config, "num_attention_heads", None),
        n_embd=getattr(config, "hidden_size", None),
        parameters=model.parameter_count,
        kernels=report.kernels,
        kernels_reason=report.reason,
        batches=obstacle is None,
        batches_reason=obstacle,
    )
    return LoadedModel(BatchingEngine(runner, tokenizer, share), tokenizer, runner.vocab_size, info)


def build_runner(model: Any, share: Share) -> Runner:
    """For a model that was built in memory, and so has no source."""
    return choose_runner(model, share, type(model).__name__).runner


def choose_runner(model: Any, share: Share, source: str) -> Choice:
    """The fastest runner that computes this model exactly. It takes the model over."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default, sdpa, leaves the cap out
    trial, mixers = Trial(model), recurrent_mixers(model)
    if obstacle := _obstacle(model, share.max_context):
        return _unbatched(model, share, trial, obstacle)

    undo = use_shared_attention(model)
    forward: Forward = partial(forward_batch, model, spans_gpus=share.num_gpus > 1)
    if mixers:
        spare_slots = snapshot_slots(from_config(model.config.to_dict()), share)
        forward = RecurrentLayers(forward, mixers, share.max_concurrency + spare_slots, undo)
    fastest, report = accelerate_decoder(model, forward, trial, share)
    plain = PagedRunner(forward, trial.vocab_size, 2 * TRIAL_TOKENS, model.device, share.kernels)
    # Fused layers have passed a trial already, and do not run the model's own code.
    if fastest is forward and (obstacle := trial.run(plain)):
        undo.close()
        return _unbatched(model, share, trial, obstacle)
    runner, report = serving_runner(fastest, trial.vocab_size, share, source, report, model)
    if isinstance(forward, RecurrentLayers):
        return Choice(HybridRunner(runner, forward, spare_slots), report)
    return Choice(runner, report)


def _obstacle(model: Any, max_context: int) -> str | None:
    """Why the model cannot batch, of the things that a short trial would not show."""
    if not model.is_backend_compatible() and not recurrent_mixers(model):
        return "its attention cannot be replaced"
    return config_obstacle(model.config.get_text_config().to_dict(), max_context)


def _unbatched(model: Any, share: Share, trial: Trial, obstacle: str) -> Choice:
    logger.warning("This model runs one sequence at a time, on its own cache: %s", obstacle)
    runner = UnbatchedRunner(model, trial.vocab_size)
    runner.continues_in_chunks = trial.run(runner) is None
    report = pack_model(model, share, run=partial(trial.run, runner))
    runner.release()
    return Choice(runner, report, obstacle)
