"""The llama.cpp backend: one copy of a GGUF file's weights and one KV cache for all sequences.

llama.cpp meets a caller's mistake with abort(), so the runner checks what it passes on. It
computes in the engine's thread with as many threads as torch, which samples there: on Linux both
then use one OpenMP team in turn, and neither's idle threads spin against the other's.
"""

from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
import torch

from deployments.backends.llama.convert import cached_conversion
from deployments.backends.llama.model import (
    LlamaModel,
    free_with,
    rehearse,
    require_gpu,
    take_errors,
)
from deployments.backends.llama.tokenizer import LlamaTokenizer
from deployments.engine.interfaces import STEP_TOKENS, Chunk, LoadedModel
from deployments.engine.loop import BatchingEngine
from deployments.errors import LoadError
from deployments.model_info import TextInfo
from deployments.shares import gguf_type
from deployments.sources import Source
from deployments.specs import Share, TextSpec

_GPU_PASS_TOKENS = 512  # fills a GPU; more only takes memory
_CPU_CHEAP_ROWS = 4  # a step of more rows is bound by arithmetic
_ONE_THREAD_PARAMETERS = 2_000_000  # below this, a second thread only spins


def load(spec: TextSpec, share: Share) -> LoadedModel:
    if share.device == "cuda":
        require_gpu()
    source = Source.of(spec)
    name = source.weight_files(source.list_files())[0]
    if name.endswith(".gguf"):
        path = source.fetch() / name
        rehearse(path)
    else:
        path = cached_conversion(source, gguf_type(spec, share.dtype))
    model = LlamaModel(path, share.device)
    if not share.threads and llama_cpp.llama_model_n_params(model.handle) < _ONE_THREAD_PARAMETERS:
        torch.set_num_threads(1)
    runner, tokenizer = LlamaRunner(model, share), LlamaTokenizer(model)
    info = TextInfo(
        model_path=source.public_name(spec.source),
        n_layer=llama_cpp.llama_model_n_layer(model.handle),
        n_head=llama_cpp.llama_model_n_head(model.handle),
        n_embd=llama_cpp.llama_model_n_embd(model.handle),
        block_size=llama_cpp.llama_model_n_ctx_train(model.handle),
        parameters=llama_cpp.llama_model_n_params(model.handle),
    )
    cheap_rows = _CPU_CHEAP_ROWS if share.device == "cpu" else None
    engine = BatchingEngine(runner, tokenizer, share, cheap_rows=cheap_rows)
    return LoadedModel(engine, tokenizer, model.vocab_size, info)


class LlamaRunner:
    def __init__(self, model: LlamaModel, share: Share) -> None:
        self.vocab_size = model.vocab_size
        self.rewinds = not (
            llama_cpp.llama_model_is_recurrent(model.handle)
            or llama_cpp.llama_model_is_hybrid(model.handle)
        )
        self._window = llama_cpp.llama_model_n_swa(model.handle)
        self._tokens: list[list[int]] = [[] for _ in range(share.max_concurrency)]  # by slot

        self._context = _create_context(model, share)
        self._step_tokens = llama_cpp.llama_n_batch(self._context)
        self._batch = llama_cpp.llama_batch_init(self._step_tokens, 0, 1)
        free_with(self, _free, self._batch, self._context, model)
        self._memory: Any = llama_cpp.llama_get_memory(self._context)
        if not self._memory or llama_cpp.llama_pooling_type(self._context) > 0:
            raise LoadError(f"{model.path} is an embedding model, which generates no text")

    def forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        rewound = [chunk for chunk in chunks if chunk.start != len(self._tokens[chunk.slot])]
        for chunk in rewound:
            self._truncate(chunk.slot, chunk.start)
        for chunk in rewound:  # only now is there sure to be room
            self._restore_window(chunk.slot)
        self._decode(chunks)
        for chunk in chunks:
            self._tokens[chunk.slot] += chunk.tokens
        shape = (sum(chunk.num_logits for chunk in chunks), self.vocab_size)
        if not shape[0]:
            return torch.empty(shape)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return torch.from_numpy(logits.copy())  # the next step may move llama.cpp's buffer

    def fork(self, source: int, target: int, length: int) -> None:
        self._tokens[target] = self._tokens[source][:length]
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)  # shares the cells
        self._restore_window(target)

    def free(self, slot: int) -> None:
        self._truncate(slot, 0)

    def _truncate(self, slot: int, length: int) -> None:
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
        batch = self._batch
        if (count := sum(len(chunk.tokens) for chunk in chunks)) > self._step_tokens:
            raise ValueError(f"a step of {count} tokens is over the limit of {self._step_tokens}")
        row = 0
        for chunk in chunks:
            first_wanted = len(chunk.tokens) - chunk.num_logits
            for offset, token in enumerate(chunk.tokens):
                batch.token[row] = token
                batch.pos[row] = chunk.start + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = chunk.slot
                batch.logits[row] = offset >= first_wanted
                row += 1
        batch.n_tokens = count
        if status := llama_cpp.llama_decode(self._context, batch):
            cause = "the KV cache is full" if status == 1 else take_errors()
            raise RuntimeError(f"llama.cpp failed a step: {cause}")


def _create_context(model: LlamaModel, share: Share) -> Any:
    if share.max_concurrency > (limit := llama_cpp.llama_max_parallel_sequences()):
        raise LoadError(f"llama.cpp allows a max_concurrency of {limit} at most")
    if llama_cpp.llama_model_has_encoder(model.handle) or llama_cpp.llama_model_is_diffusion(
        model.handle
    ):
        raise LoadError(f"{model.path} is not a causal language model")
    on_gpu = share.device == "cuda"
    params = llama_cpp.llama_context_default_params()
    params.n_seq_max = share.max_concurrency
    params.n_batch = STEP_TOKENS[share.device] + share.max_concurrency
    # On a CPU a step is one pass, since each pass reads all the weights from memory.
    params.n_ubatch = _GPU_PASS_TOKENS if on_gpu else params.n_batch
    params.n_ctx = max(share.kv_tokens, params.n_batch)  # llama.cpp cuts n_batch to n_ctx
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
