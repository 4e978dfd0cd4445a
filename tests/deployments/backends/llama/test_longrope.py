"""A Phi-3 file takes LongRoPE's factors by each sequence's length, as transformers does."""

import math

import gguf
import numpy as np
import pytest
import torch

from deployments.backends.llama.generate import open_model
from deployments.engine.interfaces import Chunk
from deployments.files.gguf_types import exact_context_length
from deployments.sizing.shares import standalone_share
from tests.deployments.backends.hf.architectures import LONGROPE
from tests.support.gguf_files import BYTE_TOKENS, write_all
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.planning import spec
from tests.support.runner_suite import KV_TOKENS, SLOTS, RunnerSuite, random_tokens

ORIGINAL, LONGEST = 32, 512
TOKENS = ("<unk>", "<s>", "</s>", *BYTE_TOKENS)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    settings = {"original_max_position_embeddings": ORIGINAL, "rope_parameters": dict(LONGROPE)}
    model = tiny_model("phi3", vocab_size=len(TOKENS), **settings)
    config, path = model.config, tmp_path_factory.mktemp("phi3") / "model.gguf"
    writer = gguf.GGUFWriter(path, "phi3")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(LONGEST)
    writer.add_rope_scaling_orig_ctx_len(ORIGINAL)
    growth = math.log(LONGEST / ORIGINAL) / math.log(ORIGINAL)
    writer.add_rope_scaling_attn_factors(math.sqrt(1 + growth))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.PHI3, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.numpy())
    for side in ("short", "long"):
        writer.add_tensor(f"rope_factors_{side}.weight", np.float32(LONGROPE[f"{side}_factor"]))
    write_all(writer)
    return model, path


def open_runner(path, **sizes):
    return open_model([path], cpu_share("llama_cpp", threads=1, **sizes))[1]


@pytest.mark.parametrize("max_context", [ORIGINAL, LONGEST])
def test_a_short_prompt_gets_the_short_factors_in_a_large_pool(phi3, max_context):
    model, path = phi3
    text = random_tokens(0, 20)
    logits = open_runner(path, max_context=max_context).forward([Chunk(0, 0, text, 20)])
    torch.testing.assert_close(logits, plain_logits(model, text), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("backend", "caches"), [("llama_cpp", 2), ("native", 1)])
def test_the_plan_books_a_second_cache_only_beyond_the_original_length(phi3, backend, caches):
    specs = [spec(phi3[1], backend=backend, max_context=n) for n in (ORIGINAL, LONGEST)]
    shares = [standalone_share(each, "cpu") for each in specs]
    short, long = (share.kv_bytes / share.kv_tokens for share in shares)
    assert long == caches * short


@pytest.mark.parametrize(("window", "expected"), [(2047, 2047), (0, 4096), (262144, 4096)])
def test_the_context_ends_at_the_sliding_window_that_llama_cpp_ignores(window, expected):
    metadata = {"phi3.context_length": 4096, "phi3.attention.sliding_window": window}
    assert exact_context_length(metadata | {"general.architecture": "phi3"}) == expected


class TestAcrossTheOriginalLength(RunnerSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def runner(cls, phi3):
        return open_runner(phi3[1], max_concurrency=SLOTS, kv_tokens=KV_TOKENS)

    @pytest.fixture
    def reference(self, phi3):
        """Each position as the last of its sequence."""

        def logits(text):
            short = plain_logits(phi3[0], text[:ORIGINAL])
            return torch.cat([short, plain_logits(phi3[0], text)[ORIGINAL:]])

        return logits

    def test_a_short_sequence_may_continue_a_long_ones_prefix(self, runner, reference):
        text = random_tokens(0, 50)
        runner.forward([Chunk(0, 0, text, 1)])
        runner.fork(0, 1, 10)
        logits = runner.forward([Chunk(1, 10, text[10:12], 2), Chunk(0, 20, text[20:21], 1)])
        self.assert_close(logits, reference(text)[[10, 11, 20]])
