"""Makes the checkpoints in this folder with their formats' own tools, on a CPU.

    python tests/support/quantized/make.py NAME...

Beside each goes `expected.safetensors`: some tokens, and the logits that the same tool gave for
them from the packed tensors. The tools need different releases of transformers, so install
each in an environment of its own:

| Names       | Made with                                                          |
|-------------|--------------------------------------------------------------------|
| `gptq-*`    | gptqmodel 7.6.0, transformers 5.19.0                               |
| `awq-gemm`  | autoawq 0.2.9, transformers 4.51.3, and no triton                  |
| `awq-*`     | gptqmodel 7.6.0, transformers 5.19.0                               |
| `ct-2025-*` | llmcompressor 0.5.1, compressed-tensors 0.9.4, transformers 4.51.3 |
| `ct-*`      | llmcompressor 0.15.0, compressed-tensors 0.20.1, transformers 5.19 |
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 64
SIZES = {
    **{"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 128},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"max_position_embeddings": 256, "initializer_range": 0.1, "tie_word_embeddings": False},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KEPT = ("config.json", "quantize_config.json", "model.safetensors")
TOKENS = torch.randint(3, VOCAB_SIZE, (17, 64), generator=torch.Generator().manual_seed(0))
PROMPT, CALIBRATION = TOKENS[:1, :16], TOKENS[1:]


def save_tokenizer(folder):
    """The word `w7` is token 7."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB_SIZE)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_float_model(folder, model_type="llama", **sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | sizes))
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.1)
        elif name.endswith("o_proj.weight"):
            parameter.data[::5].abs_()  # so that some zero points are 0
    model.half().save_pretrained(folder)
    return save_tokenizer(folder)


def gptqmodel(source, target, model=None, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    save_float_model(source, **model or {})
    backend = "torch_awq" if settings.get("method") == "awq" else "torch"
    loaded = GPTQModel.load(source, QuantizeConfig(offload_to_disk=False, **settings), device="cpu")
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in CALIBRATION.tolist()]
    loaded.quantize(rows, backend=backend)
    loaded.save(target)
    return GPTQModel.load(target, device="cpu", backend=backend, dtype=torch.float16).model


def autoawq(source, target):
    from awq import AutoAWQForCausalLM

    tokenizer = save_float_model(source, "qwen2", num_key_value_heads=2)
    loaded = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    loaded.quantize(tokenizer, settings, calib_data=CALIBRATION.tolist(), max_calib_seq_len=64)
    loaded.save_quantized(target)
    return loaded.model  # whose layers hold the packed tensors now


def llmcompressor(source, target, groups, model=None, ignore=(), calibrates=False):
    from compressed_tensors.quantization import disable_quantization
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import CompressedTensorsConfig

    tokenizer = save_float_model(source, **model or {})
    groups = {f"group_{n}": {"targets": ["Linear"], **each} for n, each in enumerate(groups)}
    modifier = GPTQModifier if calibrates else QuantizationModifier
    rows = {"input_ids": CALIBRATION.tolist(), "attention_mask": [[1] * 64] * len(CALIBRATION)}
    oneshot(
        model=source,
        tokenizer=tokenizer,
        recipe=modifier(config_groups=groups, ignore=["lm_head", *ignore]),
        dataset=Dataset.from_dict(rows),
        num_calibration_samples=len(CALIBRATION),
        output_dir=target,
    )
    expanded = CompressedTensorsConfig(run_compressed=False)
    loaded = AutoModelForCausalLM.from_pretrained(
        target, quantization_config=expanded, torch_dtype=torch.float32
    )
    loaded.apply(disable_quantization)  # of activations: the weights are under test
    return torch.nn.Module.float(loaded)  # the older release expands them to float16


def weights(bits, strategy, **more):
    return {"weights": {"num_bits": bits, "strategy": strategy, **more}}


def activations(kind, **more):
    return {"input_activations": {"num_bits": 8, "type": kind, "strategy": "tensor", **more}}


def fp8(target, strategy, **more):
    stated = weights(8, strategy, type="float", **more)
    return {"targets": [target], **stated, **activations("float", dynamic=strategy != "tensor")}


INT4 = weights(4, "group", group_size=32)
RECIPES = {
    "gptq-int4": partial(gptqmodel, bits=4, group_size=32, desc_act=False),
    "gptq-act-order": partial(  # with zero points, and a last group that is short
        gptqmodel,
        model={"intermediate_size": 160},
        **{"bits": 4, "group_size": 64, "desc_act": True, "act_group_aware": False, "sym": False},
    ),
    "gptq-v2-mixed": partial(
        gptqmodel,
        **{"bits": 8, "group_size": -1, "sym": False, "format": "gptq_v2"},
        act_group_aware=False,
        dynamic={r"-:.*\.v_proj": {}, r"+:.*\.(up|down)_proj": {"bits": 4, "group_size": 32}},
    ),
    "gptq-experts": partial(
        gptqmodel,
        model={"model_type": "qwen3_moe", **EXPERTS},
        **{"bits": 4, "group_size": 32, "desc_act": True, "act_group_aware": False},
    ),
    "awq-gemm": autoawq,
    "awq-symmetric": partial(
        gptqmodel,
        model={"num_key_value_heads": 2},
        method="awq",
        format="gemm",
        bits=4,
        group_size=32,
    ),
    "ct-int4": partial(llmcompressor, groups=[INT4], ignore=["re:.*down_proj"], calibrates=True),
    "ct-mixed": partial(
        llmcompressor,
        groups=[
            weights(4, "group", group_size=32, symmetric=False),
            weights(8, "channel", symmetric=False) | {"targets": ["re:.*(gate|up)_proj"]},
            weights(8, "group", group_size=64) | {"targets": ["model.layers.0.mlp.down_proj"]},
        ],
    ),
    "ct-w8a8": partial(
        llmcompressor, groups=[weights(8, "channel") | activations("int", symmetric=False)]
    ),
    "ct-fp8": partial(
        llmcompressor,
        groups=[
            fp8("re:.*self_attn.*_proj", "tensor"),
            fp8("re:.*(gate|up)_proj", "channel"),
            fp8("re:.*down_proj", "block", block_structure=[16, 32]),
        ],
    ),
    "ct-experts": partial(
        llmcompressor,
        model={"model_type": "qwen3_moe", **EXPERTS},
        groups=[INT4],
        ignore=["re:.*mlp.gate$"],
    ),
    "ct-2025-act-order": partial(
        llmcompressor,
        groups=[weights(4, "group", group_size=32, actorder="group")],
        calibrates=True,
    ),
}


def make(name):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        model = RECIPES[name](source, target)
        with torch.no_grad():
            logits = model(PROMPT).logits[0].float()
        (folder := Path(__file__).parent / name).mkdir(exist_ok=True)
        for file in Path(target).iterdir():
            if file.name in KEPT:
                shutil.copyfile(file, folder / file.name)
    save_file({"tokens": PROMPT[0].clone(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        make(each)
