"""A PEFT adapter as the source computes what peft computes."""

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from deployments.backends.hf.generate import load_runner
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import Chunk
from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.sizing.shares import PlanError, standalone_share
from tests.support.models import cpu_share, plain_logits, tiny_model
from tests.support.planning import spec, write_model
from tests.support.runner_suite import random_tokens

ADAPTERS = {
    "lora": LoraConfig(target_modules="all-linear", init_lora_weights=False),
    "dora": LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True),
    "tied-head": LoraConfig(target_modules=["lm_head"], init_lora_weights=False),
    "new-tokens": LoraConfig(target_modules=["v_proj"], init_lora_weights=False),
    "ia3": IA3Config(init_ia3_weights=False),
}


def save_adapter(tmp_path, name):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if name == "new-tokens":
        base.resize_token_embeddings(136, mean_resizing=False)
    tuned = get_peft_model(base, ADAPTERS[name]).eval()
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=name == "new-tokens")
    return tuned, spec(tmp_path / "adapter")


def load(chat):
    loaded, _ = load_runner(chat, standalone_share(chat, "cpu"))
    assert loaded.execution.is_described, loaded.execution.reasons
    return loaded.runner


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_equal_pefts(tmp_path, name):
    tuned, chat = save_adapter(tmp_path, name)
    text = random_tokens(0, 12)
    expected = plain_logits(tuned, text)
    with tuned.disable_adapter():
        assert not torch.allclose(plain_logits(tuned, text), expected, atol=1e-2)
    logits = load(chat).forward([Chunk(0, 0, text, 12)])
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


NEW = [128, 129]
BOTH_ENDS = ["embed_tokens", "lm_head"]


def save_with_two_tokens(tmp_path, is_tied, saves_embeddings, **settings):
    tiny_model("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(130, mean_resizing=False)
    lora = LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM", **settings)
    tuned = get_peft_model(base, lora).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_embeddings)
    return tuned, spec(tmp_path / "adapter")


@pytest.mark.parametrize("saves_embeddings", ["auto", False])
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"modules_to_save": BOTH_ENDS}),
        (True, {"modules_to_save": BOTH_ENDS}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": NEW}),
        (False, {"trainable_token_indices": dict.fromkeys(BOTH_ENDS, NEW)}),
    ],
)
def test_an_adapter_that_adds_two_tokens(tmp_path, is_tied, saves_embeddings, settings):
    tuned, chat = save_with_two_tokens(tmp_path, is_tied, saves_embeddings, **settings)
    text = [*random_tokens(0, 6), *NEW, 7]
    logits = load(chat).forward([Chunk(0, 0, text, 9)])
    torch.testing.assert_close(logits, plain_logits(tuned, text), atol=2e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": NEW[1:]}]
)
def test_new_rows_are_read_or_the_adapter_is_refused(tmp_path, is_tied, settings):
    tuned, chat = save_with_two_tokens(tmp_path / "whole", is_tied, True, **settings)
    logits = load(chat).forward([Chunk(0, 0, [5, *NEW], 3)])
    torch.testing.assert_close(logits, plain_logits(tuned, [5, *NEW]), atol=2e-4, rtol=0)
    _, chat = save_with_two_tokens(tmp_path / "part", is_tied, False, **settings)
    with pytest.raises(LoadError, match=r"lack some of their rows.*save_embedding_layers"):
        load(chat)


def test_an_adapters_own_templates_replace_its_base_models(tmp_path):
    _, chat = save_adapter(tmp_path, "lora")
    for owner in ("base", "adapter"):
        (tmp_path / owner / "additional_chat_templates").mkdir()
        (tmp_path / owner / "additional_chat_templates/tool_use.jinja").write_text(owner)
    template = Source.of(chat).fetch() / "additional_chat_templates/tool_use.jinja"
    assert template.read_text() == "adapter"


def test_only_a_backend_that_merges_is_planned(tmp_path):
    _, chat = save_adapter(tmp_path, "lora")
    assert standalone_share(spec(chat.source, "action"), "cpu").backend == "transformers"
    with pytest.raises(PlanError, match=r"cannot merge a PEFT adapter\. Use transformers"):
        standalone_share(spec(chat.source, backend="llama_cpp"), "cpu")


def test_an_adapter_for_another_model_is_refused(tmp_path):
    _, chat = save_adapter(tmp_path, "lora")
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    with pytest.raises(LoadError, match="does not fit its base model"):
        load(chat)


def test_a_load_error_is_short(tmp_path):
    config = {"model_type": "t5", "architectures": ["T5Model"]}
    folder = write_model(tmp_path / "t5", config)
    with pytest.raises(LoadError, match="T5Config") as error:
        load_pretrained(AutoModelForCausalLM, folder, spec("org/t5"), cpu_share())
    assert len(str(error.value)) < 400
