"""Text generation on ONNX Runtime, from a ready file or from an export made on first use."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from deployments.backends.onnx.descriptor import export_obstacle
from deployments.backends.onnx.export import exported_file, prebuilt_file
from deployments.backends.onnx.graph import export_decoder
from deployments.backends.onnx.prebuilt_runner import PrebuiltRunner
from deployments.backends.onnx.runner import OnnxRunner
from deployments.backends.onnx.session import choose_providers, open_session
from deployments.engine.interfaces import LoadedModel, Runner
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.executors.verify import Reference, fault_of
from deployments.files.sources import Source
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.model_shape import read_shape
from deployments.tokenization.hf import HfTokenizer


def load(spec: TextSpec, share: Share) -> LoadedModel:
    folder = Source.of(spec).fetch()
    tokenizer = HfTokenizer.load(folder, spec.trust_remote_code)
    runner = load_runner(spec, share)
    config = _read_config(spec)
    batches = runner.batches if isinstance(runner, PrebuiltRunner) else True
    info = TextInfo(
        n_layer=getattr(config, "num_hidden_layers", None),
        n_head=getattr(config, "num_attention_heads", None),
        n_embd=getattr(config, "hidden_size", None),
        parameters=read_shape(spec).parameters,
        batches=batches,
        batches_reason=None if batches else "batching alters this file's logits",
    )
    return LoadedModel(BatchingEngine(runner, tokenizer, share), tokenizer, runner.vocab_size, info)


def load_runner(spec: TextSpec, share: Share) -> Runner:
    providers = choose_providers(spec.providers, share)
    if path := prebuilt_file(spec):
        session = open_session(path, providers, share)
        return PrebuiltRunner(session, _read_config(spec), share.kv_tokens)

    def export(model: Any, path: Path) -> None:
        obstacle = export_obstacle(model.config.get_text_config().to_dict())
        if obstacle is None:
            reference = Reference.of_transformers(model, share.max_context)
            export_decoder(model, path)
            session = open_session(path, providers, share)
            obstacle = fault_of(
                reference.fault, OnnxRunner(session, reference.tokens, share.device)
            )
        if obstacle:
            raise LoadError(f"onnx cannot run {spec.source}: {obstacle}")

    path = exported_file(spec, share, AutoModelForCausalLM, export)
    return OnnxRunner(open_session(path, providers, share), share.kv_tokens, share.device)


def _read_config(spec: TextSpec) -> Any:
    folder = Source.of(spec).fetch()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read the config.json of {spec.source}: {error}") from error
    return config.get_text_config()
