"""The plan books scores and masks where they are built, and only there."""

import pytest
from transformers import AutoConfig, AutoModel

from deployments.sizing.attention_memory import score_copies
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import wanted_share
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.planner import make_plan
from tests.support.models import TINY
from tests.support.planning import GIB, llama, spec, write_model
from tests.support.tiny_embedders import save_modules

QWEN3_EMBEDDING = llama(1024, 28, 16, 8, 3072, 151669, 32768, head_dim=128) | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "tie_word_embeddings": True,
    "sliding_window": None,
    "use_sliding_window": False,
}


@pytest.mark.parametrize("node", [Node(8, 8 * GIB), Node(8, 64 * GIB, 1, 8 * GIB)])
def test_an_embedder_with_32768_positions_plans_on_8_gib(tmp_path, node):
    folder = save_modules(write_model(tmp_path / "m", QWEN3_EMBEDDING))
    share = make_plan({"m": spec(folder, "embedding")}, Cluster((node,))).models["m"].share
    assert (share.max_context, share.device) == (32768, "cuda" if node.gpus else "cpu")


@pytest.mark.parametrize(
    "model_type",
    ["bert", "xlm-roberta", "distilbert", "modernbert", "qwen3", "mistral", "mpnet", "deberta-v2"],
)
def test_scores_are_booked_unless_transformers_runs_sdpa(model_type):
    config = AutoConfig.for_model(model_type, **TINY | {"vocab_size": 8, "pad_token_id": 0})
    uses_sdpa = AutoModel.from_config(config).config._attn_implementation == "sdpa"
    assert (score_copies(from_config(config.to_dict())) == 0) == uses_sdpa


@pytest.mark.parametrize(
    ("changes", "backend", "grows"),
    [
        ({}, "transformers", False),
        ({"sliding_window": 512}, "transformers", False),
        ({"sliding_window": 512, "use_sliding_window": True}, "transformers", True),
        ({"use_bidirectional_attention": True}, "transformers", True),
        ({}, "onnx", True),
    ],
)
def test_only_a_window_or_scores_cost_the_square_of_the_length(changes, backend, grows):
    shape = from_config(QWEN3_EMBEDDING | changes)

    def attention_bytes(context):
        wanted = spec("unused", "reranker", max_context=context)
        share = wanted_share(wanted, shape, "transformers", "cpu")
        return descriptor_of(backend).attention_bytes(wanted, shape, share)

    assert attention_bytes(8192) == (4 if grows else 1) * attention_bytes(4096)
