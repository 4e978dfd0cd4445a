"""GPTQ and AWQ checkpoints on transformers. These need the `gptq` extra."""

from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.protocol.specs import ChatSpec
from tests.support.families import on_modules
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.runner_suite import random_tokens

pytestmark = pytest.mark.skipif(not find_spec("gptqmodel"), reason="needs the `gptq` extra")

GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def pack(codes, order=range(8)):
    """Eight 4-bit codes of a row to an int32, the first in the lowest bits."""
    nibbles = codes.unflatten(1, (-1, 8))[..., list(order)].long()
    return (nibbles << 4 * torch.arange(8)).sum(dim=-1).int().contiguous()


def save_checkpoint(folder, method):
    """Returns the float model that the checkpoint stands for."""
    model = tiny_model("llama", hidden_size=128, intermediate_size=256).requires_grad_(False)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, layer = tensors.pop(name), name.removesuffix(".weight")
        groups = weight.unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(dim=-1, keepdim=True) / 7).half()
        steps = (groups / scales).round()
        weight.copy_((steps * scales).flatten(1))
        codes, scales = steps.flatten(1) + 8, scales[..., 0].T.contiguous()
        tensors[f"{layer}.scales"] = scales
        if method == "gptq":
            tensors[f"{layer}.qweight"] = pack(codes).T.contiguous()
            tensors[f"{layer}.qzeros"] = pack(torch.full_like(scales, 7))  # stored less one
            tensors[f"{layer}.g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
        else:
            tensors[f"{layer}.qweight"] = pack(codes.T, AWQ_ORDER)
            tensors[f"{layer}.qzeros"] = pack(torch.full_like(scales, 8))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"gptq": {"sym": True}, "awq": {"version": "gemm", "zero_point": True}}[method]
    model.config.quantization_config = {"quant_method": method, "bits": 4, "group_size": GROUP}
    model.config.quantization_config |= settings
    model.config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_checkpoint_batches_and_gives_the_logits_of_its_weights(tmp_path, method):
    plain, text = save_checkpoint(tmp_path, method), random_tokens(0, 20)
    spec, share = ChatSpec(source=str(tmp_path), quantization=method), cpu_share()
    runner = on_modules(load_pretrained(AutoModelForCausalLM, tmp_path, spec, share), share).runner
    logits, expected = runner.forward([Chunk(0, 0, text, 20)]), plain_logits(plain, text)
    assert runner.rewinds
    assert (logits - expected).norm() / expected.norm() < 0.05
