"""A tiny random model of each family that sees, and what plain transformers makes of a prompt."""

import io
import sys
from copy import deepcopy
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, TokenizersBackend
from transformers.processing_utils import ProcessorMixin

from deployments.protocol.messages import Conversation, GenerateRequest, Image
from tests.support.families import DECODERS
from tests.support.models import TINY
from tests.support.pictures import saved
from tests.support.tiny_tokenizers import save_byte_level

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_VIT = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN_VIT = {"hidden_size": 48, "intermediate_size": 40, "depth": 3, "num_heads": 2}
_QWEN_VIT |= {"out_hidden_size": 64, "patch_size": 4, "initializer_range": 0.1}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 36}
_DEEPSTACK = _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]}
_MROPE = {"head_dim": 16, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.5}
_PARTIAL = _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_TILES = {"size": {"longest_edge": 78}, "max_image_size": {"longest_edge": 26}}
_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}

# The model's type, its language model, its tower, and further keys of its config.
SEEING = {
    "idefics3": (
        "idefics3",
        {"model_type": "llama"},
        _VIT | {"image_size": 26},
        {"scale_factor": 3},
    ),
    "smolvlm": ("smolvlm", {"model_type": "llama"}, _VIT | {"image_size": 26}, {}),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"rope_parameters": _MROPE["rope_parameters"]},
        _QWEN_VIT | {"window_size": 24, "fullatt_block_indexes": [1]},
        {},
    ),
    "qwen3-vl": ("qwen3_vl", _MROPE, _DEEPSTACK, {}),
    "qwen3-vl-moe": ("qwen3_vl_moe", _MROPE | _EXPERTS, _DEEPSTACK, {}),
    "qwen3.5": ("qwen3_5", DECODERS["qwen3.5"][1] | {"rope_parameters": _PARTIAL}, _QWEN3_VIT, {}),
    "gemma3": (
        "gemma3",
        DECODERS["gemma3"][1],
        _VIT | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _VIT, {}),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3", "head_dim": 16}
        | {"rope_parameters": _YARN | {"original_max_position_embeddings": 32}},
        _VIT,
        {"multimodal_projector_bias": True},
    ),
}
_TOKENS = {
    "image_token": "<image>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "video_token": "<video>",
}
_FRAMING = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_FRAMING += ["[IMG_BREAK]", "[IMG_END]", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else PLACEHOLDER }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _image_processor(model_type):
    module, name, settings = {
        "idefics3": ("idefics3", "Idefics3", _TILES),
        "smolvlm": ("smolvlm", "SmolVLM", _TILES),
        "gemma3": ("gemma3", "Gemma3", {"size": {"height": 48, "width": 48}}),
        "mistral3": ("pixtral", "Pixtral", {"size": {"longest_edge": 60}, "patch_size": 4}),
    }.get(model_type, ("qwen2_vl", "Qwen2VL", _PIXELS))
    code = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    return getattr(code, f"{name}ImageProcessorPil")(**settings)


@cache
def _rules(folder):
    save_byte_level(folder)
    return (folder / "tokenizer.json").read_text()


def save_seeing(folder, name, **text_overrides):
    """Returns transformers' model, and its processor without the part for videos."""
    model_type, text, vision, outer = SEEING[name]
    rules = Tokenizer.from_str(_rules(folder.parent))
    rules.add_special_tokens([AddedToken(each, normalized=False) for each in _FRAMING])
    tokenizer = TokenizersBackend(
        tokenizer_object=rules, eos_token="<|im_end|>", extra_special_tokens=_TOKENS
    )
    placeholder = "<|vision_start|><image><|vision_end|>" if "qwen" in name else "<image>"
    placeholder = "<start_of_image>" if name == "gemma3" else placeholder
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", repr(placeholder))
    ids = {"image_token_id": tokenizer.image_token_id}
    if name == "gemma3":
        ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(t) for key, t in _TOKENS.items()}
    sizes = TINY | {"vocab_size": 544, "max_position_embeddings": 1024}
    config = AutoConfig.for_model(
        model_type,
        text_config=sizes | deepcopy(text) | text_overrides,
        vision_config=dict(vision),
        **{"pad_token_id": 0, "initializer_range": 0.1} | ids | outer,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        if tensor.ndim == 1 or "projection_weight" in key:
            tensor += 0.2 * torch.randn_like(tensor)
    images = _image_processor(model_type)
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return model, _processor(config, images, tokenizer)


def _processor(config, images, tokenizer):
    if config.model_type == "gemma3":
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    if config.model_type == "mistral3":
        # It takes one function from the processor that needs torchvision. Pillow's has it too.
        package, pillow = "transformers.models.pixtral", sys.modules[type(images).__module__]
        with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": pillow}):
            code = import_module(f"{package}.processing_pixtral")
        return code.PixtralProcessor(images, tokenizer, 4, 2, image_token="<image>")
    if "qwen" not in config.model_type:  # SmolVLM's own also needs one for videos
        tokens = (26 // 4 // config.scale_factor) ** 2
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=tokens)
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer, None)


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def message(role, *parts, **more):
    """Of texts and Pillow's images, as the dialects hand it to a model."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": Image(saved(part), f"{role}[{index}]")}
        for index, part in enumerate(parts)
    ]
    is_text = all(isinstance(part, str) for part in parts)
    return {"role": role, "content": "".join(parts) if is_text else content, **more}


def greedy(messages, max_tokens=6, **more):
    options = {"max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True} | more
    return GenerateRequest(Conversation(messages), {"temperature": 0}, **options)


def plain_inputs(processor, messages):
    text = processor.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    pictures = [PIL.Image.open(io.BytesIO(each.data)) for each in Conversation(messages).images]
    return processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")


@torch.inference_mode()
def plain_reply(model, inputs, max_tokens=6):
    """The greedy tokens of transformers' `generate`, and their logprobs."""
    output = model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


def assert_equal(reply, inputs, expected, tolerance=3e-4):
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert list(reply.token_ids) == expected[0]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected[1], abs=tolerance)
