import asyncio
import sys
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import llama_cpp
import pytest
import torch
from tokenizers import Tokenizer

from deployments.backends.llama import generate as llama
from deployments.backends.llama.convert import convert
from deployments.engine.interfaces import Chunk, Job
from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.protocol.messages import Sampling, merge
from deployments.protocol.specs import ActionSpec, ChatSpec
from deployments.text.action_table import ActionTable
from tests.support.gguf_files import BYTE_TOKENS, converted, open_runner, save_model, write_random
from tests.support.models import SMOL, cpu_share, fetch, hub_tokenizer, plain_logits, plain_model
from tests.support.runner_suite import RunnerSuite, random_tokens

SHARE = cpu_share("llama_cpp", threads=1)


class Converted(RunnerSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp(cls.model_type)
        return save_model(folder, cls.model_type), open_runner(converted(folder, cls.quantization))

    @pytest.fixture
    def runner(self, saved):
        return saved[1]

    @pytest.fixture
    def reference(self, saved):
        return partial(plain_logits, saved[0])


class TestLlama(Converted):
    model_type, quantization = "llama", "f32"


class TestQwen2(Converted):
    model_type, quantization = "qwen2", "f32"


class TestFlashAttention(Converted):
    """The path of every file but an f32 one. Its KV cache and sums are float16."""

    model_type, quantization, tolerance = "llama", "f16", 0.02


class Foreign(RunnerSuite):
    """The reference is one pass over the whole text, in a context of its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, tmp_path_factory):
        return write_random(tmp_path_factory.mktemp("gguf") / "model.gguf", cls.architecture)

    @pytest.fixture
    def runner(self, path):
        return open_runner(path)

    @pytest.fixture
    def reference(self, path):
        return lambda text: open_runner(path).forward([Chunk(0, 0, text, len(text))])


class TestSlidingWindow(Foreign):
    architecture = "gemma2"
    tolerance = 2e-3  # llama.cpp reads GELU from a float16 table

    @pytest.mark.parametrize("by_fork", [False, True])
    def test_rewinding_to_cells_that_left_the_window(self, runner, reference, by_fork):
        text = random_tokens(0, 100)
        # Slot 1 leaves a gap before slot 0. Its next text runs on into slot 0's old cells.
        runner.forward([Chunk(1, 0, text[:10], 0), Chunk(0, 0, text, 0)])
        runner.forward([Chunk(1, 0, random_tokens(1, 60), 0)])
        assert llama_cpp.llama_memory_seq_pos_min(runner._memory, 0) > 30, "nothing was reused"
        if by_fork:
            runner.fork(0, 2, 30)
        logits = runner.forward([Chunk(2 if by_fork else 0, 30, text[30:35], 5)])
        self.assert_close(logits, reference(text)[30:35])


class TestHybrid(Foreign):
    architecture = "lfm2"

    def test_it_says_that_it_cannot_rewind(self, runner):
        assert not runner.rewinds


def test_a_bad_step_raises_and_the_runner_lives_on(tmp_path):
    model, text = save_model(tmp_path), random_tokens(0, 10)
    runner = open_runner(converted(tmp_path))
    for chunks, cause in [
        ([Chunk(0, 0, [5] * 300, 1)], "over the limit"),
        ([Chunk(0, 0, [10**6], 1)], "token"),
        ([Chunk(0, 3, [5], 1)], "past the end"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            runner.forward(chunks)
        runner.free(0)
    with pytest.raises(RuntimeError, match="KV cache is full"):
        for slot in range(3):
            runner.forward([Chunk(slot, 0, [5] * 250, 0)])
    logits = runner.forward([Chunk(0, 0, text, 10)])
    torch.testing.assert_close(logits, plain_logits(model, text), atol=1e-4, rtol=0)


def test_a_file_loads_quietly_and_shows_only_its_name(tmp_path, capfd):
    path = write_random(tmp_path / "tiny.gguf", "lfm2")
    loaded = llama.load(ChatSpec(source=str(path)), SHARE)
    loaded.engine.close()
    assert loaded.info["model_path"] == "tiny.gguf"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("tokens", "kept_bytes", "cause"),
    [
        (BYTE_TOKENS, -1000, "cannot load .*bad.gguf.*not within the file bounds"),
        ([*BYTE_TOKENS, "a", "a"], None, "crashes on .*bad.gguf.*GGML_ASSERT"),
        (["a", "b"], None, "bad.gguf lacks the byte tokens"),
    ],
)
def test_a_bad_file_is_a_load_error(tmp_path, tokens, kept_bytes, cause):
    path = write_random(tmp_path / "bad.gguf", "gemma2", ["<unk>", "<s>", "</s>", *tokens])
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(LoadError, match=cause):
        llama.load(ChatSpec(source=str(path)), SHARE)


def test_too_many_sequences_are_a_load_error(tmp_path):
    with pytest.raises(LoadError, match="max_concurrency of 256"):
        open_runner(write_random(tmp_path / "tiny.gguf", "gemma2"), max_concurrency=257)


def test_a_gpu_share_on_a_cpu_build_names_the_remedy():
    if llama_cpp.llama_supports_gpu_offload():
        pytest.skip("this build can use a GPU")
    with pytest.raises(LoadError, match="-DGGML_CUDA=on"):
        llama.load(ActionSpec(source=SMOL), replace(SHARE, device="cuda"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torch_and_llama_cpp_share_one_openmp_runtime():
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert len([path for path in mapped if Path(path).name.startswith("libgomp.so")]) == 1


def test_smollm2_in_f32_gives_the_logits_of_transformers(tmp_path):
    chat = [{"role": "user", "content": "What is 12 times 12?"}]
    ids = hub_tokenizer(SMOL).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    convert(Source(repo_id=SMOL), tmp_path / "smol.gguf", "f32")
    runner = open_runner(tmp_path / "smol.gguf")
    (tmp_path / "smol.gguf").unlink()  # pytest would keep half a gigabyte
    logits = runner.forward([Chunk(0, 0, ids, len(ids))])
    torch.testing.assert_close(logits, plain_logits(plain_model(SMOL), ids), atol=2e-3, rtol=0)


async def whole(engine, job):
    return merge([delta async for delta in engine.generate(job)])


@pytest.mark.slow
async def test_smollm2_as_an_action_model():
    spec = ActionSpec(source=SMOL)
    table, loaded = ActionTable(spec), llama.load(spec, SHARE)
    state = "AngleToEnemy=8.11, AngleToEnemyScore=0.99, FacingToArena=-0.98.  1 2"
    prompt = spec.prompt_template.format(state=state)
    ids = loaded.tokenizer.encode(prompt)
    assert ids == Tokenizer.from_file(str(fetch(SMOL) / "tokenizer.json")).encode(prompt).ids
    assert loaded.tokenizer.chat_template == hub_tokenizer(SMOL).chat_template
    assert loaded.info["model_path"] == SMOL
    job = Job(ids, table.max_tokens, eos_ids=loaded.tokenizer.eos_ids, grammar=table.grammar)
    with closing(loaded.engine) as engine:
        jobs = [replace(job, sampling=Sampling(seed=seed)) for seed in range(4)]
        for reply in await asyncio.gather(*(whole(engine, job) for job in jobs)):
            assert reply.finish_reason == "stop"
            assert reply.text.startswith(" ") and table.parse(reply.text)


async def test_requests_at_once_or_cancelled_and_resent_do_not_disturb_each_other(tmp_path):
    save_model(tmp_path)
    loaded = llama.load(ChatSpec(source=str(converted(tmp_path))), SHARE)
    jobs = [Job(random_tokens(seed, 5 + seed), 100, Sampling(temperature=0)) for seed in range(2)]

    async def cancel_and_resend(job):
        for _ in range(5):
            async with aclosing(engine.generate(replace(job, max_tokens=1500))) as deltas:
                async for delta in deltas:
                    if delta.token_ids:
                        break
        return await whole(engine, job)

    with closing(loaded.engine) as engine:
        alone = [(await whole(engine, job)).token_ids for job in jobs]
        for second in (partial(whole, engine), cancel_and_resend):
            together = await asyncio.gather(whole(engine, jobs[0]), second(jobs[1]))
            assert [reply.token_ids for reply in together] == alone
        assert engine.activity().aborted
        engine.check_health()
