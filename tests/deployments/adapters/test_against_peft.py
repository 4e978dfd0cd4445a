"""Each adapter of a mixed batch gives peft's logits, on both executors."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.adapters.base import AdapterBase
from deployments.backends.hf.described import from_modules, load_described
from deployments.backends.native.gguf import load_runner
from deployments.engine.interfaces import Chunk
from deployments.engine.sequence_input import SequenceInput
from deployments.executors.compiled import CompiledExecutor
from deployments.executors.described import Served
from deployments.executors.eager import TorchExecutor
from deployments.executors.packed_linear import Packer, new_packer
from deployments.executors.runner import PagedRunner
from deployments.sizing.model_shape import read_shape
from tests.support import quantized_checkpoints
from tests.support.adapters import save_lora
from tests.support.families import DECODERS, described, tiny
from tests.support.gguf_files import converted, save_model
from tests.support.kernels import INSTRUCTION_SETS, kernels_for, needs_kernels
from tests.support.models import cpu_share, plain_logits
from tests.support.planning import spec

pytestmark = needs_kernels

TEXTS = torch.randint(3, 60, (5, 40), generator=torch.Generator().manual_seed(0)).tolist()


def load(model, folder):
    lora = AdapterBase(spec("tiny"), model.executor.description).read(folder)
    return SequenceInput(adapter=model.executor.load_adapter(lora))


def mixed(runner, inputs, lengths=(37, 6, 13, 2, 9)):
    """Each sequence's logits from the end of its prompt on: one step of prompts, then decodes."""
    slots = list(zip(range(len(inputs)), inputs, lengths, TEXTS, strict=False))
    steps = [[Chunk(slot, 0, text[:n], 1, own) for slot, own, n, text in slots]]
    for i in range(2):
        steps += [[Chunk(s, n + i, [text[n + i]], 1, own) for s, own, n, text in slots]]
    logits = torch.stack([runner.forward(step) for step in steps], dim=1)
    return [(text[: n + 2], found) for (_, _, n, text), found in zip(slots, logits, strict=True)]


def assert_equals_peft(model, adapted, atol=2e-4):
    """`adapted` has a folder, or None for the base, with its reference."""
    inputs = {folder: folder and load(model, folder) for folder, _ in adapted}
    results = mixed(model.runner, [inputs[folder] for folder, _ in adapted])
    for (text, found), (_, reference) in zip(results, adapted, strict=True):
        torch.testing.assert_close(found, plain_logits(reference, text)[-3:], atol=atol, rtol=0)


def around(executor):
    runner = PagedRunner(executor, executor.description.lm_head.outputs, 512, "cpu")
    return Served(runner, None, None, executor=executor)


def both_executors(model):
    return described(model), described(model, cpu_share(kernels="plain"))


@pytest.mark.parametrize("family", DECODERS)
def test_every_family(family, tmp_path):
    base = tiny(family)
    stacks = {n.split(".", 3)[3] for n, w in base.named_parameters() if w.ndim == 3 and "exp" in n}
    first = save_lora(base, tmp_path / "a", target_parameters=sorted(stacks) or None)
    second = save_lora(base, tmp_path / "b", seed=1, r=7)
    pairs = [(tmp_path / "a", first), (None, base), *[(tmp_path / "b", second)] * 2]
    assert not torch.allclose(*(plain_logits(m, TEXTS[0]) for m in (base, first)), atol=0.01)
    for model in both_executors(base):
        assert_equals_peft(model, pairs)


def test_ranks_scales_and_chosen_modules(tmp_path):
    base = tiny("llama", hidden_size=72, intermediate_size=100, num_hidden_layers=3)
    settings = [
        {
            "rank_pattern": {"q_proj": 1, r"layers\.1\..*up_proj": 33},
            "alpha_pattern": {"v_proj": 3},
        },
        {"use_rslora": True, "r": 18, "alpha_pattern": {"^model.layers.0.mlp.down_proj": 40}},
        {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [0, 2]},
        {"target_modules": r".*\.(o|gate)_proj", "exclude_modules": ["layers.1.self_attn.o_proj"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ]
    folders = [tmp_path / str(i) for i in range(len(settings))]
    pairs = [(f, save_lora(base, f, **own)) for f, own in zip(folders, settings, strict=True)]
    for model in both_executors(base):
        assert_equals_peft(model, pairs)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_a_row_is_the_same_whatever_its_batch_mates(instructions, tmp_path):
    base, share = tiny("llama", intermediate_size=100), cpu_share()
    packer = Packer(kernels_for(instructions))
    model = around(CompiledExecutor(from_modules(base, "lm", share), packer))
    pairs = []
    for name, dtype in {"a": torch.float32, "b": torch.bfloat16, "c": torch.float16}.items():
        reference = save_lora(base, tmp_path / name, seed=len(pairs), r=3 + 7 * len(pairs))
        file = tmp_path / name / "adapter_model.safetensors"
        save_file({key: each.to(dtype) for key, each in load_file(file).items()}, file)
        for weight in (w for key, w in reference.named_parameters() if "lora_" in key):
            weight.data = weight.data.to(dtype).float()
        pairs.append((tmp_path / name, reference))
    assert_equals_peft(model, pairs)
    a, b, c = (load(model, folder) for folder, _ in pairs)
    for own in (a, b, None):
        mates = [[own], [own] * 5, [own, c, b, None, a]]
        alone, *others = (mixed(model.runner, each)[0][1] for each in mates)
        assert all(alone.equal(each) for each in others)


def test_adapters_that_name_each_expert(tmp_path):
    """As peft saved them before transformers stacked the experts."""
    base = tiny("mixtral")
    reference = save_lora(
        base, tmp_path, target_modules=["q_proj"], target_parameters=["down_proj"]
    )
    file, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    tensors = load_file(file)
    for key in [key for key in tensors if ".experts." in key]:
        stack = tensors.pop(key)
        parts = stack.chunk(4) if "lora_A" in key else [stack[:, i::4] for i in range(4)]
        for i, part in enumerate(parts):
            tensors[key.replace("mlp.experts.", f"block_sparse_moe.experts.{i}.w2.")] = part.clone()
    save_file(tensors, file)
    config.write_text('{"peft_type": "LORA", "r": 4, "target_modules": ["q_proj", "w2"]}')
    assert_equals_peft(described(base), [(tmp_path, reference)])


def test_a_gguf_base_whose_queries_and_keys_are_reordered(tmp_path):
    base = save_model(tmp_path / "base")
    reference, file = save_lora(base, tmp_path / "a"), converted(tmp_path / "base")
    model = load_runner(spec(file), cpu_share("native"), [file])[0]
    assert_equals_peft(model, [(tmp_path / "a", reference), (None, base)])


@pytest.mark.parametrize("weights", ["int8", "int4", "bfloat16", "gptq-act-order"])
def test_over_quantised_weights(weights, tmp_path):
    """The C executor against the torch one on the same weights, which rounds no activations."""
    folder, settings = tmp_path / "base", {"quantization": weights}
    if weights in quantized_checkpoints.NAMES:
        settings, config = {}, quantized_checkpoints.config_of(weights)
        quantized_checkpoints.save_checkpoint(weights, folder)
        sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        sizes += ("num_key_value_heads", "vocab_size")
        base = tiny("llama", **{key: config[key] for key in sizes})
    else:
        (base := tiny("llama")).save_pretrained(folder)
    share = cpu_share(dtype="bfloat16" if weights == "bfloat16" else "float32")
    own = spec(folder, **({} if weights == "bfloat16" else settings))

    def build(checkpoint):
        fast = CompiledExecutor(checkpoint, new_packer(checkpoint.dtype))
        return around(fast), around(TorchExecutor(checkpoint, expands=True))

    model, plain = load_described(build, "lm", None, folder, own, read_shape(own), share)
    save_lora(base, tmp_path / "a", size=0.1)
    found, expected = (
        torch.cat([logits for _, logits in mixed(m.runner, [load(m, tmp_path / "a"), None])])
        for m in (model, plain)
    )
    without = torch.cat([logits for _, logits in mixed(plain.runner, [None, None])])
    assert (found - expected).norm() < 0.1 * (without - expected).norm()
