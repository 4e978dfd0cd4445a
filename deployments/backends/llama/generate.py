"""The llama.cpp backend: one copy of a GGUF file's weights and one KV cache for all sequences.

llama.cpp meets a caller's mistake with abort(), so the runner checks what it passes on. It
computes in the engine's thread with as many threads as torch, which samples there: on Linux both
then use one OpenMP team in turn, and neither's idle threads spin against the other's.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch

from deployments.backends.llama.convert import cached_conversion
from deployments.backends.llama.longrope import read_longrope
from deployments.backends.llama.model import (
    LlamaModel,
    free_with,
    rehearse,
    require_gpu,
    take_errors,
)
from deployments.backends.llama.tokenizer import LlamaTokenizer
from deployments.engine.interfaces import STEP_TOKENS, Chunk, LoadedModel, Runner
from deployments.engine.interrupt import Interrupted, current_interrupt
from deployments.engine.longrope import LongRopeRunner
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.files.gguf_types import gguf_type
from deployments.files.sources import Source
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec

_GPU_PASS_TOKENS = 512  # fills a GPU; more only takes memory
_CPU_CHEAP_ROWS = 4  # a step of more rows is bound by arithmetic
_CHEAP_CONTEXT_DIVISOR = 16  # at that context a row's attention takes half as long as the weights
_LEAST_CHEAP_CONTEXT = 256  # a tiny model's step is mostly overhead
_CACHE_SLOTS = 32  # beyond max_concurrency, for prefixes that no request is using
_PROMPT_TOKENS = 16  # a chunk of this many is worth a pass over the weights of its own
_SHARED_PASS_CELLS = 768  # up to this many, attending to other sequences' cells costs less
_POOL_MULTIPLE = 256  # llama.cpp rounds a context up to this
_ONE_THREAD_PARAMETERS = 2_000_000  # below this, a second thread only spins
_ABORTED = 2  # a status of llama_decode
# llama.cpp asks this after each operation. Python would have to take the GIL every time, so it is
# C's `strlen`, of an Interrupt's string.
_IS_INTERRUPTED = ctypes.cast(ctypes.CDLL(None).strlen, llama_cpp.ggml_abort_callback)
_NEVER = ctypes.create_string_buffer(1)


def load(spec: TextSpec, share: Share) -> LoadedModel:
    if share.device == "cuda":
        require_gpu()
    source = Source.of(spec)
    names = source.weight_files(source.list_files())
    if names[0].endswith(".gguf"):
        folder = source.fetch()
        paths = [folder / name for name in names]
        rehearse(*paths)
    else:
        paths = [cached_conversion(source, gguf_type(spec, share.dtype))]
    model, runner = open_model(paths, share)
    tokenizer = LlamaTokenizer(model)
    info = TextInfo(
        model_path=source.public_name(spec.source),
        n_layer=llama_cpp.llama_model_n_layer(model.handle),
        n_head=llama_cpp.llama_model_n_head(model.handle),
        n_embd=llama_cpp.llama_model_n_embd(model.handle),
        block_size=llama_cpp.llama_model_n_ctx_train(model.handle),
        parameters=llama_cpp.llama_model_n_params(model.handle),
        kernels="plain",
        kernels_reason="llama.cpp has kernels of its own",
        batches=True,
    )
    limits = _cpu_draft_limits(model) if share.device == "cpu" else {}
    engine = BatchingEngine(runner, tokenizer, share, **limits)
    return LoadedModel(engine, tokenizer, model.vocab_size, info)


def open_model(paths: Sequence[Path], share: Share) -> tuple[LlamaModel, Runner]:
    """`paths` is a file, or the parts of a split one."""
    pool_tokens = -(-_pool_tokens(share) // _POOL_MULTIPLE) * _POOL_MULTIPLE
    short_tokens, overrides = read_longrope(paths, pool_tokens)
    model = LlamaModel(paths[0], share.device, overrides=overrides)
    if not share.threads and llama_cpp.llama_model_n_params(model.handle) < _ONE_THREAD_PARAMETERS:
        torch.set_num_threads(1)
    runner = LlamaRunner(model, share)
    if not short_tokens or share.max_context <= short_tokens:
        return model, runner
    long = LlamaRunner(model, replace(share, kv_tokens=pool_tokens + _POOL_MULTIPLE))
    return model, LongRopeRunner(runner, long, short_tokens, STEP_TOKENS[share.device])


def _pool_tokens(share: Share) -> int:
    """llama.cpp cuts a step to the size of its context."""
    return max(share.kv_tokens, STEP_TOKENS[share.device] + share.max_concurrency)


def _cpu_draft_limits(model: LlamaModel) -> dict[str, int]:
    """Rows share a pass over the weights, but llama.cpp attends for each of a few on its own."""
    width = llama_cpp.llama_model_n_layer(model.handle) * llama_cpp.llama_model_n_embd(model.handle)
    context = llama_cpp.llama_model_n_params(model.handle) // (width * _CHEAP_CONTEXT_DIVISOR)
    return {"cheap_rows": _CPU_CHEAP_ROWS, "cheap_context": max(context, _LEAST_CHEAP_CONTEXT)}


class LlamaRunner(Runner):
    def __init__(self, model: LlamaModel, share: Share) -> None:
        self.vocab_size = model.vocab_size
        self.rewinds = not (
            llama_cpp.llama_model_is_recurrent(model.handle)
            or llama_cpp.llama_model_is_hybrid(model.handle)
        )
        self.snapshots = not self.rewinds  # llama.cpp copies a recurrent state when it is written
        self._window = llama_cpp.llama_model_n_swa(model.handle)
        self.shares_cells = self.rewinds and not self._window  # `_restore_window` unshares them
        spare_slots = max(llama_cpp.llama_max_parallel_sequences() - share.max_concurrency, 0)
        self.cache_slots = min(_CACHE_SLOTS, spare_slots) if self.shares_cells else 0
        slots = share.max_concurrency + self.cache_slots
        self._tokens: list[list[int]] = [[] for _ in range(slots)]  # by slot
        self._splits_steps = share.device == "cpu"
        self.interruptible = self.shares_cells and share.device == "cpu"

        self._context = _create_context(model, share, slots)
        self._step_tokens = llama_cpp.llama_n_batch(self._context)
        self._batch = llama_cpp.llama_batch_init(self._step_tokens, 0, 1)
        free_with(self, _free, self._batch, self._context, model)
        self._memory: Any = llama_cpp.llama_get_memory(self._context)
        if not self._memory or llama_cpp.llama_pooling_type(self._context) > 0:
            raise LoadError(f"{model.path} is an embedding model, which generates no text")

    def forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        rewound = [chunk for chunk in chunks if chunk.start != len(self._tokens[chunk.slot])]
        for chunk in rewound:
            self.truncate(chunk.slot, chunk.start)
        for chunk in rewound:  # only now is there sure to be room
            self._restore_window(chunk.slot)
        if (count := sum(len(chunk.tokens) for chunk in chunks)) > self._step_tokens:
            raise ValueError(f"a step of {count} tokens is over the limit of {self._step_tokens}")
        ends = accumulate(chunk.num_logits for chunk in chunks)
        rows = {c.slot: range(end - c.num_logits, end) for c, end in zip(chunks, ends, strict=True)}
        logits = np.empty((sum(map(len, rows.values())), self.vocab_size), np.float32)
        for members in split_into_passes(chunks) if self._splits_steps else [chunks]:
            self._decode(members)
            for chunk in members:
                self._tokens[chunk.slot] += chunk.tokens
            if wanted := [row for chunk in members for row in rows[chunk.slot]]:
                found = llama_cpp.llama_get_logits(self._context)
                logits[wanted] = np.ctypeslib.as_array(found, (len(wanted), self.vocab_size))
        return torch.from_numpy(logits)

    def fork(self, source: int, target: int, length: int) -> None:
        self._tokens[target] = self._tokens[source][:length]
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)  # shares the cells
        self._restore_window(target)

    def free(self, slot: int) -> None:
        self.truncate(slot, 0)

    def truncate(self, slot: int, length: int) -> None:
        if length > len(self._tokens[slot]):
            raise ValueError(f"position {length} is past the end of slot {slot}")
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length or -1, -1):
            raise ValueError("this model's recurrent state cannot rewind")
        del self._tokens[slot][length:]

    def _restore_window(self, slot: int) -> None:
        """Recompute a shortened sequence if llama.cpp has reused cells that left its window."""
        tokens = self._tokens[slot]
        if not self._window or not tokens:
            return
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        if not 0 <= oldest <= max(0, len(tokens) - self._window + 1):
            llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
            for start in range(0, len(tokens), self._step_tokens):
                self._decode([Chunk(slot, start, tokens[start : start + self._step_tokens], 0)])

    def _decode(self, chunks: Sequence[Chunk]) -> None:
        batch, row = self._batch, 0
        for chunk in chunks:
            first_wanted = len(chunk.tokens) - chunk.num_logits
            for offset, token in enumerate(chunk.tokens):
                batch.token[row] = token
                batch.pos[row] = chunk.start + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = chunk.slot
                batch.logits[row] = offset >= first_wanted
                row += 1
        batch.n_tokens = row
        interrupt = current_interrupt()
        asked = interrupt.address if interrupt else ctypes.addressof(_NEVER)
        llama_cpp.llama_set_abort_callback(self._context, _IS_INTERRUPTED, asked)
        if status := llama_cpp.llama_decode(self._context, batch):
            if status == _ABORTED:
                raise Interrupted
            cause = "the KV cache is full" if status == 1 else take_errors()
            raise RuntimeError(f"llama.cpp failed a step: {cause}")


def split_into_passes(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """The chunks of a step that go to llama.cpp together, on a CPU.

    Its flash attention gives each sequence its own cells only if all have equally many tokens.
    Otherwise a tile of 64 tokens is computed against the cells of every sequence in the pass that
    any of them sees, so a prompt beside a few long decodes takes several times as long.
    """

    def cells(members: Sequence[Chunk]) -> int:
        return sum(chunk.start + len(chunk.tokens) for chunk in members)

    decodes = [chunk for chunk in chunks if len(chunk.tokens) < _PROMPT_TOKENS]
    passes = [decodes] if decodes else []
    for chunk in sorted(chunks, key=lambda chunk: -chunk.start):
        if len(chunk.tokens) < _PROMPT_TOKENS:
            continue
        if passes and cells([*passes[-1], chunk]) <= _SHARED_PASS_CELLS:
            passes[-1].append(chunk)
        else:
            passes.append([chunk])
    return passes


def _create_context(model: LlamaModel, share: Share, slots: int) -> Any:
    if share.max_concurrency > (limit := llama_cpp.llama_max_parallel_sequences()):
        raise LoadError(f"llama.cpp allows a max_concurrency of {limit} at most")
    if llama_cpp.llama_model_has_encoder(model.handle) or llama_cpp.llama_model_is_diffusion(
        model.handle
    ):
        raise LoadError(f"{model.path} is not a causal language model")
    on_gpu = share.device == "cuda"
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max = slots
    params.n_batch = STEP_TOKENS[share.device] + share.max_concurrency
    # On a CPU llama.cpp splits no pass further, since each reads all the weights from memory.
    params.n_ubatch = _GPU_PASS_TOKENS if on_gpu else params.n_batch
    params.n_ctx = _pool_tokens(share)
    params.n_threads = params.n_threads_batch = share.threads or torch.get_num_threads()
    params.kv_unified = True  # or the cache is split by sequence, and a partial fork aborts
    params.swa_full = True  # or sliding-window layers get less than the KV budget
    params.offload_kqv = params.op_offload = on_gpu
    # Flash attention, on by default, reads only a sequence's own cells, but works in float16.
    if model.metadata.get("general.file_type") == str(llama_cpp.LLAMA_FTYPE_ALL_F32):
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
    context = llama_cpp.llama_init_from_model(model.handle, params)
    if not context:
        raise LoadError(
            f"llama.cpp cannot make a context of {params.n_ctx} tokens for {model.path}: "
            f"{take_errors()}"
        )
    return context


def _free(batch: Any, context: Any, model: LlamaModel) -> None:
    """Takes `model` only so that it outlives its context."""
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
