import time
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from deployments.backends.onnx import generate as onnx_lm
from deployments.backends.onnx.generate import load_runner
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.protocol.specs import ChatSpec
from tests.deployments.backends.onnx import onnx_files
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.runner_suite import KV_TOKENS, RunnerSuite, random_tokens

pytestmark = pytest.mark.slow  # an export takes seconds

SHARE = cpu_share("onnx", max_context=KV_TOKENS, kv_tokens=KV_TOKENS)
MODELS = {
    "llama": partial(tiny_model, "llama"),
    "gpt2": partial(tiny_model, "gpt2"),
    # Its second layer has a sliding window.
    "qwen2": partial(
        tiny_model, "qwen2", use_sliding_window=True, sliding_window=12, max_window_layers=1
    ),
}


def build(name):
    """With norms and biases that matter: transformers starts them at 1 and 0."""
    model = MODELS[name]().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def source(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "ready":
            onnx_files.save_optimum_decoder(build("llama"), folder)
        else:
            build(name).save_pretrained(folder)
        return folder

    return source


def open_runner(folder, share=SHARE, **settings):
    return load_runner(ChatSpec(source=str(folder), **settings), share)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class TestOnnxRunner(RunnerSuite):
    @pytest.fixture(scope="class", params=[*MODELS, "ready"])
    @staticmethod
    def name(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(source, name):
        return open_runner(source(name))

    @pytest.fixture(scope="class")
    @staticmethod
    def reference(name):
        return partial(plain_logits, build("llama" if name == "ready" else name))

    def test_logits_come_in_the_order_of_the_chunks(self, runner, reference):
        texts = [random_tokens(seed, length) for seed, length in enumerate([1, 7, 1, 4])]
        wanted = [1, 3, 1, 0]
        logits = runner.forward([Chunk(i, 0, texts[i], wanted[i]) for i in range(4)])
        self.assert_close(logits, torch.cat([reference(texts[i])[-wanted[i] :] for i in range(3)]))


def test_the_export_is_made_once(source, monkeypatch):
    open_runner(source("llama"))
    monkeypatch.setattr(onnx_lm, "export_decoder", None)
    assert open_runner(source("llama")).vocab_size == 128


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.05), ("int4", 0.4)])
def test_quantised_logits_are_close_and_ignore_batch_mates(source, name, scheme, error):
    runner, text = open_runner(source(name), quantization=scheme), random_tokens(0, 20)
    beside = [
        runner.forward([Chunk(1, 0, random_tokens(seed, 9), 0), Chunk(0, 0, text, 20)])
        for seed in (1, 2)
    ]
    assert torch.equal(*beside)
    assert 1e-3 < relative_error(beside[0], plain_logits(build(name), text)) < error


def test_float16(source):
    runner = open_runner(source("llama"), replace(SHARE, dtype="float16"))
    text = random_tokens(0, 20)
    runner.forward([Chunk(0, 0, text[:15], 0)])
    logits = runner.forward([Chunk(0, 15, text[15:], 5)])
    assert logits.dtype == torch.float32
    assert 1e-5 < relative_error(logits, plain_logits(build("llama"), text)[15:]) < 0.01


def test_threads_sleep_between_steps(source):
    runner = open_runner(source("llama"), replace(SHARE, threads=2))
    time.sleep(0.1)  # torch's own threads spin for a moment
    runner.forward([Chunk(0, 0, random_tokens(0, 200), 1)])
    before_s = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before_s < 0.02


def test_a_ready_file_batches_unless_that_alters_its_logits(source, tmp_path, caplog):
    assert open_runner(source("ready")).batches
    build("llama").config.save_pretrained(tmp_path)
    onnx_files.with_one_scale_per_batch(source("ready") / "model.onnx", tmp_path / "int8.onnx")
    runner = open_runner(tmp_path / "int8.onnx")
    assert "one sequence at a time" in caplog.text
    alone = runner.forward([Chunk(0, 0, [5], 1)])
    assert torch.equal(runner.forward([Chunk(0, 0, [5], 1), Chunk(1, 0, [9], 1)])[:1], alone)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["input_ids", "attention_mask"], "has no KV cache"),
        (["input_ids", "attention_mask", "use_cache_branch"], "unknown input, use_cache_branch"),
        (["input_ids"], "has no input attention_mask"),
        (["input_ids", "attention_mask", "past_key_values.0.key"], "no output present.0.key"),
    ],
)
def test_a_ready_file_of_another_signature_is_refused(tmp_path, inputs, message):
    build("llama").config.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=message):
        open_runner(onnx_files.save_signature(tmp_path / "model.onnx", inputs))


def test_a_broken_file_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(LoadError, match=r"cannot load .*model\.onnx"):
        open_runner(tmp_path)


def test_settings_that_cannot_apply_are_refused(source):
    with pytest.raises(LoadError, match="Remove `quantization`"):
        open_runner(source("ready"), quantization="int8")
    with pytest.raises(LoadError, match="not q8_0"):
        open_runner(source("llama"), quantization="q8_0")
    with pytest.raises(LoadError, match="not bfloat16"):
        open_runner(source("llama"), replace(SHARE, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "it has conv layers"),
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5}, "has a cap"),
    ],
)
def test_attention_that_the_graph_lacks_is_refused(tmp_path, model_type, overrides, message):
    tiny_model(model_type, **overrides).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=message):
        open_runner(tmp_path)


def test_a_wrong_export_is_refused_and_not_cached(tmp_path, monkeypatch, source, exports):
    open_runner(source("gpt2"))
    other = next(p for p in exports.glob("**/gpt2*/*/model.onnx")).parent

    def export_another_model(model, path):
        for file in other.iterdir():
            (path.parent / file.name).write_bytes(file.read_bytes())

    monkeypatch.setattr(onnx_lm, "export_decoder", export_another_model)
    build("llama").save_pretrained(tmp_path / "mistaken")
    with pytest.raises(LoadError, match="logits were off"):
        open_runner(tmp_path / "mistaken")
    assert not list(exports.glob("**/mistaken/**/*.onnx"))
