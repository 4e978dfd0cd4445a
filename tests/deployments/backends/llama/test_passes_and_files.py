"""How a step is cut into passes, and what loading and closing a GGUF model leave behind."""

import ctypes
import gc
import sys
from contextlib import closing
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import torch

from deployments.backends.llama import generate, model
from deployments.backends.loading import load_model
from deployments.engine.interfaces import Chunk, Job
from deployments.protocol.messages import Sampling, merge
from deployments.protocol.specs import ChatSpec, GptSpec
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import standalone_share
from tests.support.gguf_files import (
    converted,
    open_runner,
    save_model,
    split_in_parts,
    write_all,
    write_random,
    writer_like,
)
from tests.support.kernels import needs_kernels
from tests.support.models import cpu_share, plain_logits
from tests.support.runner_suite import random_tokens


def test_a_prompt_shares_a_pass_only_with_short_sequences():
    def slots(*chunks):
        step = [Chunk(slot, start, [5] * size, 0) for slot, (start, size) in enumerate(chunks)]
        return [[chunk.slot for chunk in each] for each in generate.split_into_passes(step)]

    assert slots((0, 50), (60, 1), (0, 50)) == [[1, 0, 2]]
    assert slots((0, 100), (600, 1), (700, 3), (0, 28)) == [[1, 2], [0, 3]]
    assert slots((0, 100), (900, 100)) == [[1], [0]]


def test_logits_keep_the_order_of_the_chunks_across_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "_SHARED_PASS_CELLS", 0)
    plain, runner = save_model(tmp_path), open_runner(converted(tmp_path))
    texts = [random_tokens(seed, size) for seed, size in enumerate((20, 3, 30, 17, 1))]
    wanted = (2, 3, 0, 1, 1)
    found = runner.forward([Chunk(i, 0, texts[i], n) for i, n in enumerate(wanted)])
    expected = [plain_logits(plain, text)[-n:] for text, n in zip(texts, wanted, strict=True) if n]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


def test_a_snapshot_of_a_recurrent_state_outlives_its_source(tmp_path):
    runner, text = open_runner(write_random(tmp_path / "m.gguf", "lfm2")), random_tokens(0, 30)
    expected = runner.forward([Chunk(2, 0, text, 10)])
    runner.forward([Chunk(0, 0, text[:20], 0)])
    assert runner.snapshots
    runner.fork(0, 1, 20)
    runner.forward([Chunk(0, 20, random_tokens(1, 5), 0)])
    runner.fork(1, 3, 20)
    runner.free(0)
    found = runner.forward([Chunk(slot, 20, text[20:], 10) for slot in (3, 1)])
    torch.testing.assert_close(found, expected.repeat(2, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["llama_cpp", pytest.param("native", marks=needs_kernels)])
async def test_a_split_model_replies_as_the_whole_one(tmp_path, backend):
    save_model(tmp_path)
    whole = converted(tmp_path, "q8_0")
    first = split_in_parts(whole, tmp_path / "parts")
    assert first.name == "model-00001-of-00003.gguf"
    replies, job = [], Job(random_tokens(0, 10), 8, Sampling(temperature=0))
    for path in (whole, first):
        spec = GptSpec(source=str(path), backend=backend)
        with closing(load_model(spec, [standalone_share(spec)]).model.engine) as engine:
            replies.append(merge([delta async for delta in engine.generate(job)]).token_ids)
    assert len(replies[0]) == 8 and replies[0] == replies[1]


def test_a_file_is_checked_again_only_once_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    checked, (first, second) = [], (tmp_path / "1.gguf", tmp_path / "2.gguf")
    monkeypatch.setattr(model, "_rehearse", checked.append)
    first.write_text("a")
    for content, count in (("b", 1), (None, 1), ("bb", 2)):
        if content:
            second.write_text(content)
        model.rehearse(first, second)
        assert checked == [first] * count


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_frees_the_weights(tmp_path):
    path = write_random(tmp_path / "closed.gguf", "gemma2")
    loaded = generate.load(ChatSpec(source=str(path)), cpu_share("llama_cpp", threads=1))
    assert str(path) in Path("/proc/self/maps").read_text()
    loaded.engine.close()
    del loaded
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_type_that_llama_cpp_has_and_the_gguf_package_lacks(tmp_path, monkeypatch):
    ggml = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))
    kind = llama_cpp.GGML_TYPE_Q2_0
    block = ggml.ggml_blck_size(kind), ggml.ggml_type_size(kind)
    plain = save_model(tmp_path / "plain", hidden_size=128)
    reader, path = gguf.GGUFReader(converted(tmp_path / "plain")), tmp_path / "model.gguf"
    writer = writer_like(reader, path)
    stored_bytes = 0
    for tensor in reader.tensors:
        data, raw_type = np.array(tensor.data), None
        if tensor.name.endswith("ffn_down.weight"):
            codes = np.empty((len(data), data.shape[1] // block[0] * block[1]), np.uint8)
            count = ctypes.c_int64(data.size)
            ggml.quantize_row_q2_0_ref(data.ctypes, codes.ctypes, count)
            ggml.dequantize_row_q2_0(codes.ctypes, data.ctypes, count)
            layer = plain.model.layers[int(tensor.name.split(".")[1])]
            layer.mlp.down_proj.weight.data = torch.from_numpy(data)
            data, raw_type = codes, kind
        with monkeypatch.context() as patch:  # only the writer learns of the type
            patch.setitem(gguf.GGML_QUANT_SIZES, kind, block)
            writer.add_tensor(tensor.name, data, raw_dtype=raw_type)
        stored_bytes += data.nbytes
    write_all(writer)

    chat, text = ChatSpec(source=str(path)), random_tokens(0, 12)
    assert read_shape(chat).stored_bytes == stored_bytes
    _, runner = generate.open_model([path], standalone_share(chat, "cpu"))
    logits, expected = runner.forward([Chunk(0, 0, text, 12)]), plain_logits(plain, text)
    assert (logits - expected).norm() / expected.norm() < 0.03  # its activations have 8 bits
