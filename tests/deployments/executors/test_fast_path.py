"""Buckets, padding, cell tables and the check at load, on a CPU with a stand-in for the kernel."""

import multiprocessing
import os
import signal
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from deployments.backends.hf.described import from_modules
from deployments.engine.interfaces import Chunk, LoadedModel
from deployments.engine.loop import BatchingEngine
from deployments.executors import crash_guard, device_check, torch_layers
from deployments.executors.cuda_graphs import GraphRecorder
from deployments.executors.described import described_runner
from deployments.executors.fast_path import serving_runner, try_fast_path
from deployments.protocol.specs import Share
from deployments.sizing import hardware
from deployments.sizing.execution import choose_execution
from deployments.sizing.model_shape import from_config
from deployments.sleep.suspension import Suspension
from tests.support import families
from tests.support.byte_tokenizer import ByteTokenizer
from tests.support.models import plain_logits
from tests.support.planning import spec
from tests.support.runner_suite import KV_TOKENS, SLOTS, RunnerSuite, free_all, random_tokens
from tests.support.stand_in_attention import stand_in_attention, use_stand_ins
from tests.support.tiny_gpt import ON_TRITON, VOCAB_SIZE, gpt_reference, gpt_share, paths, tiny_gpt

pytest.importorskip("triton")
from deployments.executors import adapter_check, fusion, triton_runner
from deployments.executors.attention import triton as triton_attention
from deployments.kernels.cuda import nucleus

SIZES = {"n_embd": 32, "n_layer": 2, "n_head": 1, "vocab_size": VOCAB_SIZE}
MODEL = tiny_gpt()
TEXT = random_tokens(0, 12)


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    use_stand_ins(monkeypatch)


@pytest.fixture
def reference():
    return gpt_reference()


@pytest.fixture
def runner(_stand_in):
    runner = triton_runner.TritonRunner(MODEL, VOCAB_SIZE, KV_TOKENS, "cpu", SLOTS, KV_TOKENS)
    runner.capture(32)
    return runner


class TestBuckets(RunnerSuite):
    pass


def load(forward=MODEL, share=None):
    """The report, once the runner has shown that it serves."""
    runner, report = try_fast_path(
        forward, VOCAB_SIZE, share or gpt_share("cpu"), "tiny", ON_TRITON
    )
    text = TEXT[: share.max_context] if share else TEXT
    logits = runner.forward([Chunk(0, 0, text, len(text))])
    torch.testing.assert_close(logits, gpt_reference()(text))
    return paths(report)


def test_a_decode_step_is_one_upload_of_its_bucket(runner, monkeypatch):
    runner.forward([Chunk(slot, 0, TEXT, 0) for slot in range(3)])
    sizes, upload = [], triton_runner.upload

    def record(array, target):
        sizes.append(len(array))
        upload(array, target)

    monkeypatch.setattr(triton_runner, "upload", record)
    monkeypatch.setattr("deployments.executors.cell_tables.upload", record)
    runner.forward([Chunk(slot, len(TEXT), [5], 1) for slot in range(3)])
    assert sizes == [10 * 4]


def test_decodes_are_launched_apart_from_a_prefill(runner, reference, monkeypatch):
    rows = []

    def record(query, *arguments, **options):
        rows.append(len(query))
        return stand_in_attention(query, *arguments, **options)

    texts = [random_tokens(slot, length) for slot, length in enumerate((13, 9, 40, 1))]
    starts = 12, 4, 0, 0
    runner.forward([Chunk(slot, 0, texts[slot][: starts[slot]], 0) for slot in (0, 1)])
    monkeypatch.setattr(triton_attention, "paged_attention", record)
    logits = runner.forward([Chunk(i, at, texts[i][at:], 1) for i, at in enumerate(starts)])
    torch.testing.assert_close(logits, torch.stack([reference(text)[-1] for text in texts]))
    assert rows == [6, 41] * 2


@pytest.mark.parametrize("prompt_tokens", [3, 40])  # in a graph, and not
def test_a_step_takes_tokens_that_are_still_on_the_device(runner, reference, prompt_tokens):
    runner.forward([Chunk(0, 0, TEXT[:-1], 0)])
    picks, prompt = torch.tensor([9, TEXT[-1]]), random_tokens(1, prompt_tokens)
    logits = runner.forward([Chunk(0, 11, [~1], 1, picks=picks), Chunk(1, 0, prompt, 1)])
    torch.testing.assert_close(logits, torch.stack([reference(t)[-1] for t in (TEXT, prompt)]))


def test_more_slots_than_table_rows_take_turns(runner, reference):
    texts = {slot: random_tokens(slot, 4) for slot in range(100, 100 + 3 * SLOTS)}
    for position in range(4):
        for slot, text in texts.items():
            logits = runner.forward([Chunk(slot, position, [text[position]], 1)])
            torch.testing.assert_close(logits[0], reference(text)[position])


def test_release_frees_all_and_restore_captures_again(runner, reference):
    runner.forward([Chunk(0, 0, TEXT, 0)])
    runner.release()
    assert (runner.pool.nbytes, runner._graphs) == (0, {})
    runner.restore()
    assert sorted(rows for rows, _ in runner._graphs) == [1, 2, 4, 8, 16, 32]
    torch.testing.assert_close(runner.forward([Chunk(0, 0, TEXT, 12)]), reference(TEXT))


def test_a_wake_with_no_room_for_graphs_says_so_and_the_next_has_them_again(
    runner, reference, monkeypatch
):
    def run_out(self, step):
        raise torch.OutOfMemoryError

    engine = BatchingEngine(runner, ByteTokenizer(), gpt_share("cpu"))
    suspension = Suspension(LoadedModel(engine, ByteTokenizer(), VOCAB_SIZE), None)
    with closing(engine):
        with monkeypatch.context() as full:
            full.setattr(GraphRecorder, "capture", run_out)
            suspension.sleep()
            suspension.wake()
        assert suspension.lost.startswith("no CUDA graphs")
        torch.testing.assert_close(runner.forward([Chunk(0, 0, TEXT, 12)]), reference(TEXT))
        suspension.sleep()
        suspension.wake()
    assert (suspension.lost, len(runner._graphs)) == (None, 6)


@pytest.mark.parametrize("limits", [(256, 8, 256), (3, 1, 3), (10, 64, 10)])
def test_a_good_check_gives_the_fast_path(limits):
    assert load(share=Share("native", "cpu", "float32", *limits)) == ("triton", None)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda query, k, v, out, *_, **__: out.copy_(5 * query), "logits were off"),
        (lambda query, k, v, out, *_, **__: out.fill_(torch.nan), "logits were off"),
        (lambda *_, **__: 1 / 0, "division by zero"),
    ],
)
def test_a_failed_check_serves_on_the_plain_path(monkeypatch, kernel, cause):
    monkeypatch.setattr(triton_attention, "paged_attention", kernel)
    kernels, reason = load()
    assert kernels == "plain"
    assert cause in reason


def test_a_replay_that_does_nothing_loses_only_the_graphs(monkeypatch):
    monkeypatch.setattr(GraphRecorder, "capture", lambda self, step: lambda: None)
    kernels, reason = load()
    assert kernels == "triton"
    assert reason.startswith("no CUDA graphs: its logits were off")


def test_the_sampler_gets_its_kernel_only_if_that_is_right(monkeypatch):
    runner, _ = try_fast_path(MODEL, VOCAB_SIZE, gpt_share("cpu"), "tiny", ON_TRITON)
    assert runner.search_nucleus is nucleus.search_nucleus
    monkeypatch.setattr(nucleus, "search_nucleus", lambda weights, needed: 0 * needed)
    runner, report = try_fast_path(MODEL, VOCAB_SIZE, gpt_share("cpu"), "tiny", ON_TRITON)
    assert paths(report) == (
        "triton",
        "no kernel for top-p: its cutoffs were wrong in the check at load",
    )
    assert runner.search_nucleus is None


def test_wrong_norms_are_taken_out_again(monkeypatch):
    monkeypatch.setitem(fusion.KERNELS, "norms", (torch_layers.TorchNorm, lambda x, *_: (x, -x)))
    runner, report = try_fast_path(MODEL, VOCAB_SIZE, gpt_share("cpu"), "tiny", ON_TRITON, MODEL)
    assert paths(report)[0] == "triton"
    assert paths(report)[1].startswith("no fused norms: its logits were off")
    torch.testing.assert_close(runner.forward([Chunk(0, 0, TEXT, 12)]), gpt_reference()(TEXT))


@pytest.mark.parametrize("is_right", [True, False])
def test_adapters_get_their_kernel_and_graphs_only_if_that_is_right(monkeypatch, is_right):
    for module in (adapter_check, triton_runner):
        monkeypatch.setattr(module, "add_low_rank", lambda *_: None)
    if is_right:
        monkeypatch.setattr(torch_layers, "add_updates", lambda *_: None)
    execution = replace(ON_TRITON, has_adapters=True)
    runner, report = try_fast_path(MODEL, VOCAB_SIZE, gpt_share("cpu"), "tiny", execution, MODEL)
    assert ((1, True) in runner._graphs, (1, False) in runner._graphs) == (is_right, True)
    lost = "no kernel for adapters: its products were off by 100.00% in the check at load"
    assert paths(report) == ("triton", None if is_right else lost)


def test_longrope_has_graphs_for_short_and_long_sequences_and_after_a_wake():
    model = families.tiny("phi3", original_max_position_embeddings=8)
    share = Share("transformers", "cpu", "float32", 32, 2, 64)
    served = described_runner(from_modules(model, "lm", share), share, ON_TRITON, "tiny")
    assert paths(served.execution) == ("triton", None)
    for _ in range(2):
        served.runner.forward([Chunk(0, 0, TEXT[:7], 0)])
        for end in (8, 9, 10):
            chunks = [Chunk(0, end - 1, TEXT[end - 1 : end], 1), Chunk(1, 0, TEXT[:5], 1)]
            expected = torch.stack([plain_logits(model, TEXT[:n])[-1] for n in (end, 5)])
            torch.testing.assert_close(served.runner.forward(chunks), expected, atol=2e-4, rtol=0)
        free_all(served.runner)
        served.runner.release()
        assert served.runner.restore() is None


def test_a_model_that_reads_the_sequences_gets_no_graphs():
    def forward(batch):
        assert [each.slot for each in batch.sequences]
        return MODEL(batch)

    assert load(forward) == ("triton", "no CUDA graphs: the model handles each sequence in Python")


def crash_in_the_check():
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    triton_attention.paged_attention = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    load()


def test_after_a_check_that_killed_the_process_the_next_serves_on_the_plain_path(monkeypatch):
    process = multiprocessing.get_context("fork").Process(target=crash_in_the_check)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    for _ in range(2):
        kernels, reason = load()
        assert kernels == "plain"
        assert "an earlier process ended during the check" in reason
    monkeypatch.setattr(crash_guard, "_MEMORY_S", 0)
    assert load() == ("triton", None)


def test_a_check_that_breaks_cuda_counts_as_a_crash(monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(triton_attention, "paged_attention", lambda *_, **__: 1 / 0)
        broken.setattr(device_check, "_probe_device", lambda share: 1 / 0)
        with pytest.raises(crash_guard.DeviceLost):
            load()
    assert load()[0] == "plain"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"kernels": "plain"}, "`kernels: plain`"), ({"num_gpus": 2}, "several"), ({}, "no headers")],
)
def test_what_rules_out_a_check(monkeypatch, settings, cause):
    monkeypatch.setattr(hardware, "triton_obstacle", lambda: "no headers")
    share = Share("native", "cuda", "float16", 8, 1, 8, **settings)
    execution = choose_execution(spec("tiny"), from_config({"model_type": "gpt2", **SIZES}), share)
    kernels, reason = paths(serving_runner(MODEL, VOCAB_SIZE, share, "tiny", execution)[1])
    assert kernels == "plain"
    assert cause in reason
    assert not torch.backends.cuda.cudnn_sdp_enabled()
