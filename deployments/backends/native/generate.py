"""The native backend: GPT checkpoints that transformers need not read. It hands GGUF files on."""

import torch

from deployments.backends.native.checkpoints import GptFiles, describe_gpt, read_checkpoint
from deployments.engine.interfaces import LoadedModel, Tokenizer
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.executors.checkpoint import Checkpoint, TensorReader
from deployments.executors.described import Served, described_runner
from deployments.executors.packed_linear import kernel_obstacle
from deployments.files.sources import NANOGPT_TOKENIZER, Source, nanogpt_tokenizer
from deployments.files.stored_tensors import checkpoint_files, refuse_adapter_beside
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.execution import choose_execution
from deployments.sizing.model_shape import from_config, read_shape
from deployments.tokenization.hf import HfTokenizer
from deployments.tokenization.sentence_piece import SentencePieceTokenizer

_MAX_PADDING_ROWS = 128  # trainers round the vocabulary up, such as 50257 to 50304


def load(spec: TextSpec, share: Share) -> LoadedModel:
    source = Source.of(spec)
    if (names := source.weight_files(source.list_files()))[0].endswith(".gguf"):
        # Late: it loads llama.cpp, for its tokenizer.
        from deployments.backends.native import gguf

        folder = source.fetch()
        return gguf.load(spec, share, [folder / name for name in names])
    served, tokenizer, info = load_parts(spec, share)
    engine = BatchingEngine(served.runner, tokenizer, share)
    adapters = None if spec.adapters is None else served.adapter_host(spec, read_shape(spec), share)
    return LoadedModel(
        engine, tokenizer, served.runner.vocab_size, info, served.held, adapters=adapters
    )


def load_parts(spec: TextSpec, share: Share) -> tuple[Served, Tokenizer, TextInfo]:
    """The runner, its tokenizer and what `/info` reports."""
    source = Source.of(spec)
    folder = source.fetch()
    refuse_adapter_beside(source)
    files = read_checkpoint([folder / name for name in checkpoint_files(source)])
    config = files.config
    if share.max_context > config["n_positions"]:
        raise LoadError(
            f"max_context is {share.max_context}, but {files.path} has only "
            f"{config['n_positions']} positions"
        )
    tokenizer = _load_tokenizer(files, spec.local_files_only)
    reader = TensorReader(files.tensors, str(files.path))
    checkpoint = Checkpoint(
        describe_gpt(files), reader, getattr(torch, share.dtype), spec.quantization
    )
    execution = choose_execution(spec, from_config(config), share, None, kernel_obstacle(share))
    served = described_runner(checkpoint, share, execution, spec.source)
    info = TextInfo(
        n_layer=config["n_layer"],
        n_head=config["n_head"],
        n_embd=config["n_embd"],
        block_size=config["n_positions"],
        parameters=sum(each.numel() for each in files.tensors.values()),
        batches=True,
        **served.execution.info(),
    )
    return served, tokenizer, info


def _load_tokenizer(files: GptFiles, local_files_only: bool) -> Tokenizer:
    folder, rows = files.path.parent, files.config["vocab_size"]
    tokenizer: Tokenizer
    if files.layout == "openllm":
        name = "tokenizer.model"
        tokenizer = SentencePieceTokenizer(folder / name)
    elif files.layout == "nanogpt" and not (folder / "tokenizer.json").is_file():
        name = f"the tokenizer of {NANOGPT_TOKENIZER}"
        tokenizer = HfTokenizer.load(nanogpt_tokenizer(local_files_only))
    else:
        name = "tokenizer.json"
        tokenizer = HfTokenizer.load(folder)

    # The wrong tokenizer would give nonsense and no error. A control token added late is harmless.
    is_larger = tokenizer.piece(rows) and rows not in tokenizer.control_tokens.values()
    is_smaller = not tokenizer.piece(max(0, rows - _MAX_PADDING_ROWS))
    if is_larger or is_smaller:
        raise LoadError(
            f"{name} does not belong to {files.path}: it has "
            f"{'more' if is_larger else 'far fewer'} tokens than the model's {rows}"
        )
    return tokenizer
