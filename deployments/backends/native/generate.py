"""The native backend: our own GPT module on the batching engine. It hands GGUF files on."""

import torch

from deployments.backends.native.checkpoints import Checkpoint, build_model, read_checkpoint
from deployments.backends.native.fused_gpt import accelerate_gpt
from deployments.engine.interfaces import LoadedModel, Tokenizer
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.executors.fast_path import serving_runner
from deployments.executors.quantization import quantize
from deployments.executors.runner import PagedRunner
from deployments.files.sources import Source
from deployments.files.stored_tensors import checkpoint_files, refuse_adapter_beside
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.tokenization.hf import HfTokenizer
from deployments.tokenization.sentence_piece import SentencePieceTokenizer

_NANOGPT_TOKENIZER = "openai-community/gpt2"
_MAX_PADDING_ROWS = 128  # trainers round the vocabulary up, such as 50257 to 50304


def load(spec: TextSpec, share: Share) -> LoadedModel:
    source = Source.of(spec)
    if (names := source.weight_files(source.list_files()))[0].endswith(".gguf"):
        # Late: it loads llama.cpp, for its tokenizer.
        from deployments.backends.native import gguf_decoder

        folder = source.fetch()
        return gguf_decoder.load(spec, share, *(folder / name for name in names))
    runner, tokenizer, info = load_parts(spec, share)
    return LoadedModel(BatchingEngine(runner, tokenizer, share), tokenizer, runner.vocab_size, info)


def load_parts(spec: TextSpec, share: Share) -> tuple[PagedRunner, Tokenizer, TextInfo]:
    """The runner, its tokenizer and what `/info` reports."""
    source = Source.of(spec)
    folder = source.fetch()
    refuse_adapter_beside(source)
    checkpoint = read_checkpoint([folder / name for name in checkpoint_files(source)])
    config = checkpoint.config
    if share.max_context > config.block_size:
        raise LoadError(
            f"max_context is {share.max_context}, but {checkpoint.path} has only "
            f"{config.block_size} positions"
        )
    tokenizer = _load_tokenizer(checkpoint, spec.local_files_only)
    model = build_model(checkpoint, getattr(torch, share.dtype))
    del checkpoint  # unmaps the file before packing makes copies
    parameters = sum(weight.numel() for weight in model.parameters())
    # Still on the CPU, since a GPU's share may have room only for the quantised weights.
    quantize(model, spec.quantization, share.device)
    exact = share.dtype == "float32" and not spec.quantization
    forward, report = accelerate_gpt(model.to(share.device), share, exact)
    runner, report = serving_runner(forward, config.vocab_size, share, spec.source, report, model)
    info = TextInfo(
        n_layer=config.n_layer,
        n_head=config.n_head,
        n_embd=config.n_embd,
        block_size=config.block_size,
        parameters=parameters,
        kernels=report.kernels,
        kernels_reason=report.reason,
        batches=True,
    )
    return runner, tokenizer, info


def _load_tokenizer(checkpoint: Checkpoint, local_files_only: bool) -> Tokenizer:
    folder, rows = checkpoint.path.parent, checkpoint.config.vocab_size
    tokenizer: Tokenizer
    if checkpoint.family == "openllm":
        name = "tokenizer.model"
        tokenizer = SentencePieceTokenizer(folder / name)
    elif checkpoint.family == "nanogpt" and not (folder / "tokenizer.json").is_file():
        name = f"the tokenizer of {_NANOGPT_TOKENIZER}"
        gpt2 = Source(repo_id=_NANOGPT_TOKENIZER, local_files_only=local_files_only)
        gpt2.fetch_file("config.json")  # names the tokenizer's class
        tokenizer = HfTokenizer.load(gpt2.fetch_file("tokenizer.json").parent)
    else:
        name = "tokenizer.json"
        tokenizer = HfTokenizer.load(folder)

    # The wrong tokenizer would give nonsense and no error. A control token added late is harmless.
    is_larger = tokenizer.piece(rows) and rows not in tokenizer.control_tokens.values()
    is_smaller = not tokenizer.piece(max(0, rows - _MAX_PADDING_ROWS))
    if is_larger or is_smaller:
        raise LoadError(
            f"{name} does not belong to {checkpoint.path}: it has "
            f"{'more' if is_larger else 'far fewer'} tokens than the model's {rows}"
        )
    return tokenizer
