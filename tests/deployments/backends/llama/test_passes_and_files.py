"""How a step is cut into passes, and what loading and closing a GGUF model leave behind."""

import gc
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from deployments.backends.llama import generate, model
from deployments.engine.interfaces import Chunk, Job
from deployments.loading import load_model
from deployments.protocol import Sampling, merge
from deployments.shares import standalone_share
from deployments.specs import ChatSpec, GptSpec
from tests.deployments.kernels.cpu.test_kernels import needs_kernels
from tests.support.gguf_files import (
    converted,
    open_runner,
    save_model,
    split_in_parts,
    write_random,
)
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
