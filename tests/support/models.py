"""The real models that tests use, and tiny random ones of any architecture."""

from functools import cache

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from deployments.files.sources import Source
from deployments.protocol.specs import ChatSpec, Share

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"

TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough that a wrong mask or position shows in the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def fetch(source):
    return Source.of(ChatSpec(source=source)).fetch()


@cache
def hub_tokenizer(source):
    return AutoTokenizer.from_pretrained(fetch(source))


def plain_model(source):
    return AutoModelForCausalLM.from_pretrained(fetch(source), dtype=torch.float32).eval()


def tiny_model(model_type, **overrides):
    """The same random weights on every call."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(TINY | overrides))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_tiny_chat_model(folder, model_type="llama", **overrides):
    """A tiny random model with SmolLM2's tokenizer and chat template. Returns the folder."""
    tokenizer = hub_tokenizer(SMOL)
    tiny_model(model_type, vocab_size=len(tokenizer), **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def cpu_share(backend="transformers", **overrides):
    sizes = {"max_context": 512, "max_concurrency": 16, "kv_tokens": 2048}
    return Share(backend, "cpu", **{"dtype": "float32"} | sizes | overrides)


@torch.inference_mode()
def plain_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def plain_greedy(model, prompt_ids, max_tokens):
    """The ids that transformers' own `generate` adds, with the end token if it comes."""
    ids = torch.tensor([prompt_ids])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, len(prompt_ids) :].tolist()


def save_tiny_reranker(folder):
    torch.manual_seed(0)
    tokenizer = hub_tokenizer(MINILM)
    sizes = TINY | {"vocab_size": len(tokenizer), "num_labels": 1}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("bert", **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
