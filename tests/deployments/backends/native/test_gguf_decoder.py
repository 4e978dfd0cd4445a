"""The reference is transformers, on the very weights that Q8_0 holds."""

import gguf
import pytest
import torch
from deployments.backends.native.gguf_decoder import GgufDecoder

from deployments import LLM
from deployments.backends.llama.convert import cached_conversion
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.executors.runner import PagedRunner
from deployments.files.sources import Source
from deployments.protocol.specs import ActionSpec, GptSpec
from deployments.sizing.shares import PlanError, standalone_share
from tests.deployments.backends.llama.test_generate import Converted
from tests.deployments.kernels.cpu.test_kernels import needs_kernels
from tests.support.gguf_files import converted, save_model, write_random
from tests.support.models import SMOL, hub_tokenizer, plain_greedy, plain_logits, plain_model
from tests.support.runner_suite import KV_TOKENS, random_tokens

pytestmark = needs_kernels

Q8_0 = gguf.GGMLQuantizationType.Q8_0
TOLERANCE = 1e-3  # activations are rounded to 16 bits
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def rounded(model):
    for weight in model.parameters():
        if weight.ndim == 2:
            stored = gguf.quantize(weight.detach().numpy(), Q8_0)
            weight.data = torch.from_numpy(gguf.dequantize(stored, Q8_0))
    return model


def open_runner(path):
    decoder = GgufDecoder(path)
    return PagedRunner(decoder, decoder.vocab_size, KV_TOKENS, "cpu")


class TestLlama(Converted):
    tolerance = TOLERANCE

    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        return rounded(save_model(folder)), open_runner(converted(folder, "q8_0"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    ],
)
def test_each_variant_gives_the_same_logits_in_any_chunks(tmp_path, family, settings):
    model, text = rounded(save_model(tmp_path, family, **settings)), random_tokens(0, 60)
    runner = open_runner(converted(tmp_path, "q8_0"))
    cuts = ((0, 50), (50, 59), (59, 60))
    logits = [runner.forward([Chunk(0, a, text[a:b], b - a)]) for a, b in cuts]
    torch.testing.assert_close(torch.cat(logits), plain_logits(model, text), atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_smollm2_gives_the_greedy_text_of_transformers():
    path, tokenizer = cached_conversion(Source(repo_id=SMOL), "q8_0"), hub_tokenizer(SMOL)
    prompt = "Name the three largest cities of France."
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = plain_greedy(rounded(plain_model(SMOL)), ids, 12)
    with LLM(str(path), backend="native") as llm:
        assert llm.generate(prompt, max_tokens=12, temperature=0).text == tokenizer.decode(expected)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"llama.vocab_size", b"llama.expert_use", "it has expert_use"),
        (b"blk.1.ffn_up", b"blk.1.ffn_xp", "it has no blk.1.ffn_up.weight"),
        (
            b"output.weight\2\0\0\0@",
            b"output.weight\2\0\0\0 ",
            r"output.weight is Q8_0 .*32\), not",
        ),
        (None, None, "it ends within"),
    ],
)
def test_what_it_would_not_compute_with_is_refused(tmp_path, old, new, cause):
    save_model(tmp_path)
    path = converted(tmp_path, "q8_0")
    path.write_bytes(path.read_bytes().replace(old, new) if old else path.read_bytes()[:-999])
    with pytest.raises(LoadError, match=f"{cause}.*backend: llama_cpp"):
        GgufDecoder(path)


def test_the_plan_takes_it_only_when_asked_and_able(tmp_path):
    save_model(tmp_path)
    path = str(converted(tmp_path, "q8_0"))
    assert standalone_share(GptSpec(source=path)).backend == "llama_cpp"
    assert standalone_share(ActionSpec(source=path, backend="native")).backend == "native"
    for settings, cause in [
        ({"source": str(converted(tmp_path, "q4_0"))}, "in q8_0 only, not q4_0"),
        ({"source": str(write_random(tmp_path / "other.gguf", "gemma2"))}, "not gemma2"),
        ({"source": path, "device": "cuda"}, "device: cpu"),
        ({"source": path, "quantization": "int4"}, "cannot make it int4"),
    ]:
        with pytest.raises(PlanError, match=cause):
            standalone_share(ActionSpec(backend="native", **settings))
