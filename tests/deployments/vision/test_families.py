"""Each family that sees equals plain transformers in float32, on both executors."""

import asyncio
import json
import re
import shutil
from copy import deepcopy
from functools import cache, partial

import PIL.Image
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Conversation
from deployments.vision.operations import KernelOperations
from tests.support.models import cpu_share, fetch
from tests.support.vision import (
    SEEING,
    SMOLVLM,
    assert_equal,
    greedy,
    message,
    picture,
    plain_inputs,
    plain_reply,
)

WEIGHTS = "model.safetensors"
FIRST = [message("user", picture(70, 41), "What is this, and", picture(30, 90, 1), " this?")]
LATER = [*FIRST, message("assistant", "Noise."), message("user", "And this?", picture(64, 64, 2))]
OTHER = [
    message("user", "A longer start, so that a chunk ends elsewhere. " * 6, picture(50, 50, 3))
]
TEXT = [message("user", "No image")]
ODD = [message("user", picture(1, 1), picture(3, 2), picture(399, 9), picture(9, 300))]
CONVERSATIONS = [FIRST, LATER, OTHER, TEXT, ODD]


@pytest.fixture(scope="module")
def reference(saved):
    @cache
    def replies(name):
        _, model, processor = saved(name)
        inputs = [plain_inputs(processor, each) for each in CONVERSATIONS]
        return [(each, plain_reply(model, each)) for each in inputs]

    return replies


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("name", SEEING)
async def test_conversations_in_a_batch_equal_transformers(
    saved, serving, reference, name, kernels
):
    with serving(saved(name)[0], cpu_share(max_context=1024, kernels=kernels)) as model:
        info = model.loaded.info
        assert info.vision, info.vision_reason
        assert info.kernels_reason is None or kernels == "plain"
        replies = [await model.complete(greedy(FIRST))]
        replies += await asyncio.gather(*(model.complete(greedy(c)) for c in CONVERSATIONS[1:]))
        for messages, reply, (inputs, own) in zip(
            CONVERSATIONS, replies, reference(name), strict=True
        ):
            assert model.tokenize(Conversation(messages)) == inputs["input_ids"][0].tolist()
            assert_equal(reply, inputs, own)
        assert replies[1].cached_tokens > replies[0].prompt_tokens - 20

        thin = [message("user", picture(5000, 1), picture(1, 5000), picture(2, 1500))]
        assert len((await model.complete(greedy(thin))).token_ids) == 6


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl"])
async def test_a_tower_in_16_bits_is_close(saved, serving, reference, name, kernels):
    share = cpu_share(max_context=1024, dtype="float16", kernels=kernels)
    with serving(saved(name)[0], share) as model:
        assert model.loaded.info.kernels_reason is None or kernels == "plain"
        assert_equal(await model.complete(greedy(FIRST)), *reference(name)[0], tolerance=0.03)


def rewrite(source, folder, tensors=lambda stored: stored, config=lambda stated: stated):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors(load_file(source / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})
    stated = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config(stated)))
    return folder


def flat_config(stated):
    text = stated.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    return text | stated | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def other_way_round(stored):
    return {k: v.mT.contiguous() if ".experts." in k else v for k, v in stored.items()}


def nested_siglip(stored):
    nested = partial(re.sub, r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")
    return {nested(name): tensor for name, tensor in stored.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2.5-vl", {"config": flat_config}),
        ("qwen3-vl-moe", {"tensors": other_way_round}),
        ("gemma3", {"tensors": nested_siglip}),
    ],
)
async def test_files_as_they_were_published(saved, serving, reference, tmp_path, name, change):
    with serving(rewrite(saved(name)[0], tmp_path, **change)) as model:
        assert_equal(await model.complete(greedy(FIRST)), *reference(name)[0])


async def test_a_quantised_checkpoint_sees_through_its_float_tower(saved, serving, tmp_path):
    source, whole, processor = saved("qwen3-vl")
    rounded = deepcopy(whole)

    def in_fp8(stored):
        for name in [each for each in stored if re.search(r"language_model.*_proj", each)]:
            scale = stored[name].abs().max() / 448
            stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            rounded.get_parameter(name).copy_(stored[name].float() * scale)
        return stored

    stated = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    inputs = plain_inputs(processor, FIRST)
    with serving(rewrite(source, tmp_path, in_fp8, lambda config: config | stated)) as model:
        assert_equal(await model.complete(greedy(FIRST)), inputs, plain_reply(rounded, inputs))


@pytest.mark.parametrize("target", ["q_proj", "qkv"])
async def test_a_merged_adapter_sees_unless_it_changes_the_tower(saved, serving, tmp_path, target):
    source, _, processor = saved("qwen2.5-vl")
    lora = LoraConfig(target_modules=[target, "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(
        AutoModelForImageTextToText.from_pretrained(source, use_kernels=False), lora
    ).eval()
    tuned.save_pretrained(tmp_path)
    with serving(tmp_path) as model:
        if target == "qkv":
            assert model.sight.why_blind == "its adapter changes its vision tower"
        else:
            inputs = plain_inputs(processor, FIRST)
            assert_equal(await model.complete(greedy(FIRST)), inputs, plain_reply(tuned, inputs))


async def test_a_damaged_tower_leaves_the_text(saved, serving, reference, tmp_path):
    def damage(stored):
        stored["model.visual.blocks.0.attn.proj.weight"][0, 0] = torch.nan
        return stored

    with serving(rewrite(saved("qwen3-vl")[0], tmp_path, damage)) as model:
        assert model.loaded.info.vision is False
        assert_equal(await model.complete(greedy(TEXT)), *reference("qwen3-vl")[3])
        with pytest.raises(InvalidRequest, match="not finite") as refusal:
            await model.complete(greedy(FIRST))
        assert refusal.value.field == "user[0]"


async def test_kernels_that_fail_their_check_give_way(saved, serving, reference, monkeypatch):
    monkeypatch.setattr(KernelOperations, "add", lambda *_: None)
    with serving(saved("mistral3")[0]) as model:
        assert "its vision tower runs on torch" in model.loaded.info.kernels_reason
        assert_equal(await model.complete(greedy(FIRST)), *reference("mistral3")[0])


@pytest.mark.slow
async def test_smolvlm_equals_transformers(serving):
    folder = fetch(SMOLVLM)
    red, blue = (PIL.Image.new("RGB", (900, 200), colour) for colour in ("red", "blue"))
    messages = [
        message("user", red, "What colour is this?"),
        message("assistant", "Red."),
        message("user", blue, "What colour is this one? Answer in one word."),
    ]
    inputs = plain_inputs(AutoProcessor.from_pretrained(folder), messages)
    whole = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    )
    expected = plain_reply(whole, inputs)
    del whole
    with serving(folder, cpu_share(max_context=1024)) as model:
        reply = await model.complete(greedy(messages))
    assert_equal(reply, inputs, expected)
    assert "blue" in reply.text.lower()
