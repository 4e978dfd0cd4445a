from contextlib import ExitStack

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from deployments.executors.fused_norms import fuse_norms


class OuterEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mean_weight", [0, 1, 100])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma3RMSNorm])
def test_a_fused_norm_computes_what_the_module_does(kind, mean_weight, dtype):
    torch.manual_seed(0)
    norm, x = kind(96).requires_grad_(False).to(dtype), 50 * torch.randn(2, 5, 96).to(dtype)
    norm.weight.normal_(mean_weight, 0.3)
    expected, expected_wide = norm(x), norm(x.float())
    with ExitStack() as undo:
        fuse_norms(norm, undo)
        assert "forward" in vars(norm)
        torch.testing.assert_close(norm(x), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-5)
        torch.testing.assert_close(norm(x.float()), expected_wide)
    assert "forward" not in vars(norm)


@pytest.mark.parametrize("kind", [OuterEpsilonRMSNorm, Qwen3NextRMSNormGated, torch.nn.LayerNorm])
def test_a_module_that_computes_something_else_is_left_alone(kind):
    fuse_norms(norm := kind(96), ExitStack())
    assert "forward" not in vars(norm)
