"""A multimodal checkpoint is planned and served as its language model alone."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from deployments import LLM
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.files.sources import Source
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import standalone_share
from tests.deployments.backends.hf.architectures import ARCHITECTURES, GEMMA4
from tests.support.families import on_modules, served
from tests.support.models import TINY, fetch, hub_tokenizer, plain_greedy, plain_logits
from tests.support.planning import spec
from tests.support.runner_suite import random_tokens

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
QWEN_VIT = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
QWEN_VIT |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
MODELS = {
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, VIT),
    "smolvlm": ({"model_type": "llama"}, VIT),
    "gemma3": (ARCHITECTURES["some-layers-sliding"][1] | {"head_dim": 16}, VIT),
    "gemma4": (GEMMA4, VIT | {"num_key_value_heads": 2, "position_embedding_size": 16}),
    "qwen3_vl": ({"head_dim": 16, "rope_parameters": MROPE}, QWEN_VIT),
    "qwen3_5": (ARCHITECTURES["qwen3.5"][1], QWEN_VIT),
    "llama4": (ARCHITECTURES["chunked"][1], VIT | {"vision_output_dim": 32}),
}


def save_whole(folder, model_type):
    text_config, vision_config = MODELS[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, text_config=TINY | text_config, vision_config=dict(vision_config)
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(folder)
    return whole


@pytest.mark.parametrize("model_type", MODELS)
def test_text_equals_the_whole_models_and_no_tower_is_loaded(tmp_path, model_type):
    whole, chat = save_whole(tmp_path, model_type), spec(tmp_path)
    share = standalone_share(chat, "cpu")
    model = load_pretrained(AutoModelForCausalLM, tmp_path, chat, share)
    assert model.num_parameters() < whole.num_parameters()
    assert not [name for name, _ in model.named_parameters() if "patch" in name]
    assert read_shape(chat).parameters == pytest.approx(model.num_parameters(), rel=0.001)

    text = random_tokens(0, 30)
    for loaded in (on_modules(model, share), served(tmp_path, share)):
        assert loaded.batching_obstacle is None
        loaded.runner.forward([Chunk(0, 0, text[:20], 0), Chunk(1, 0, text[5:], 0)])
        logits = loaded.runner.forward([Chunk(0, 20, text[20:], 10)])
        torch.testing.assert_close(logits, plain_logits(whole, text)[20:], atol=2e-4, rtol=0)
    assert loaded.execution.is_described == (read_shape(chat).undescribed is None)


@pytest.mark.parametrize("trained_as", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_for_either_class_of_a_multimodal_model(tmp_path, trained_as):
    save_whole(tmp_path / "base", "qwen3_5")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(trained_as.from_pretrained(tmp_path / "base"), lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    chat, text = spec(tmp_path / "adapter"), random_tokens(0, 9)
    share = standalone_share(chat, "cpu")
    model = load_pretrained(AutoModelForCausalLM, Source.of(chat).fetch(), chat, share)
    expected = plain_logits(tuned, text)
    torch.testing.assert_close(plain_logits(model, text), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_smolvlm_answers_as_transformers_does():
    question = "What is the capital of France?"
    messages = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    tokenizer = hub_tokenizer(SMOLVLM)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    whole = AutoModelForImageTextToText.from_pretrained(fetch(SMOLVLM), dtype=torch.float32)
    expected = tokenizer.decode(plain_greedy(whole, prompt, 12), skip_special_tokens=True)
    del whole
    with LLM(SMOLVLM, device="cpu") as llm:
        reply = llm.generate(question, max_tokens=12, temperature=0)
    assert "Paris" in expected
    assert reply.text.strip() == expected.strip()
