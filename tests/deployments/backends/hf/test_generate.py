from functools import partial

import pytest
import torch

from deployments.backends.hf.generate import build_runner
from deployments.engine.interfaces import Chunk
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.runner_suite import KV_TOKENS, RunnerSuite, random_tokens

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
BATCHED = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2-sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    ),
    "gpt2": ("gpt2", {}),
    "sliding-window": ("mistral", {"sliding_window": 12}),
    "some-layers-sliding": (
        "gemma3_text",
        {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "experts": ("mixtral", {"num_local_experts": 4}),
    "short-longrope": (
        "phi3",
        {"original_max_position_embeddings": 512, "rope_parameters": LONGROPE},
    ),
}
OWN_CACHE = {
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent": ("mamba", {"state_size": 4}),
    "soft-capped": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, "sliding_window": 12}),
    "alibi": ("bloom", {}),
}


class TestTransformersRunner(RunnerSuite):
    @pytest.fixture(scope="class", params=[*BATCHED, *OWN_CACHE])
    @staticmethod
    def name(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def build(name):
        model_type, overrides = (BATCHED | OWN_CACHE)[name]
        return partial(tiny_model, model_type, **overrides)

    @pytest.fixture(scope="class")
    @staticmethod
    def runner(build):
        return build_runner(build(), cpu_share(max_context=KV_TOKENS, kv_tokens=KV_TOKENS))

    @pytest.fixture(scope="class")
    @staticmethod
    def reference(build):
        return partial(plain_logits, build())

    def test_batches_only_where_that_is_exact(self, name, runner):
        assert runner.rewinds == (name in BATCHED)


def test_longrope_past_its_threshold_equals_a_plain_pass_of_the_same_length():
    build = partial(
        tiny_model, "phi3", original_max_position_embeddings=16, rope_parameters=dict(LONGROPE)
    )
    runner, model = build_runner(build(), cpu_share()), build()
    text = random_tokens(0, 20)
    runner.forward([Chunk(0, 0, text[:14], 0)])
    for end in range(15, 21):
        logits = runner.forward([Chunk(0, end - 1, text[end - 1 : end], 1)])
        torch.testing.assert_close(
            logits[0], plain_logits(model, text[:end])[-1], atol=2e-4, rtol=0
        )
