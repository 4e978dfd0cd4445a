"""A GPU's spare KV widens a step, and the estimate follows."""

from dataclasses import replace

import pytest

from deployments.backends.vllm.generate import generating_arguments
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import fit_share, wanted_share, with_kv_tokens
from tests.support.planning import CONFIGS, GIB, spec

DENSE = CONFIGS["8b"]
HYBRID = CONFIGS["1b"] | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 8}


def fitted(budget_gib, backend="transformers", config=DENSE, device="cuda", **settings):
    chat, shape = spec("org/model", max_context=8192, **settings), from_config(config)
    wanted = wanted_share(chat, shape, backend, device)
    return chat, shape, fit_share(chat, shape, wanted, budget_gib * GIB, grow=True)


@pytest.mark.parametrize(
    ("budget_gib", "backend", "settings", "limits"),
    [
        (22, "transformers", {}, (64, 2048)),
        (36, "transformers", {}, (128, 4096)),
        (73, "transformers", {}, (512, 8192)),
        (130, "transformers", {}, (512, 8192)),
        (130, "vllm", {}, (1024, 8192)),
        (73, "transformers", {"max_concurrency": 40}, (40, 8192)),
        (73, "transformers", {"kernels": "plain"}, (64, None)),
        (73, "transformers", {"config": HYBRID}, (64, None)),
        (73, "vllm", {"config": HYBRID}, (64, None)),
        (73, "transformers", {"device": "cpu"}, (32, None)),
    ],
)
def test_the_limits_follow_the_share(budget_gib, backend, settings, limits):
    chat, shape, share = fitted(budget_gib, backend, **settings)
    assert (share.max_concurrency, share.step_tokens) == limits
    assert share.memory_bytes == estimate(chat, shape, share).total_bytes <= budget_gib * GIB


def test_vllm_is_given_them():
    chat, _, share = fitted(130, "vllm")
    arguments = generating_arguments(chat, share)
    assert (arguments["max_num_seqs"], arguments["max_num_batched_tokens"]) == (1024, 8192 + 1024)


def test_wide_steps_are_paid_for_and_go_with_the_room():
    chat, shape, wide = fitted(73)
    narrow = replace(wide, max_concurrency=64, step_tokens=2048)
    assert (
        estimate(chat, shape, wide).working_bytes > 3 * estimate(chat, shape, narrow).working_bytes
    )
    assert fit_share(chat, shape, wide, 22 * GIB) == fitted(22)[2]
    sizes = [with_kv_tokens(chat, shape, wide, 3 << n).memory_bytes for n in range(12, 20)]
    assert sizes == sorted(sizes)


def test_one_long_context_alone_widens_nothing():
    shape = from_config(DENSE | {"max_position_embeddings": 1 << 18})
    share = wanted_share(spec("org/model"), shape, "transformers", "cuda")
    assert (share.kv_tokens, share.max_concurrency, share.step_tokens) == (1 << 18, 64, 2048)
