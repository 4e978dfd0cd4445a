"""Tiny random rerankers of each family, and their margins computed directly.

The `direct_*` functions use none of Fleetserve's code: one pair at a time, the prompt tokenised
whole, and the model's own head.
"""

import json
import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GemmaTokenizer,
    Qwen2Tokenizer,
    XLMRobertaTokenizer,
)
from transformers.modeling_outputs import BaseModelOutput

from tests.support.models import TINY

BERLIN = "How many people live in Berlin?"
BERLIN_MARGINS = {
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.": 8.6071,
    "Berlin is well known for its museums.": -4.3201,
}
PAIRS = [
    ("What is the capital of France?", "Paris is the capital of France."),
    ("What is the capital of France?", "London is the capital of England, on the Thames."),
    ("What is the capital of France?", "Paris"),
    ("tea", "Green tea is steamed or fired, and black tea is left to oxidise. " * 3),
    ("Où est le café ☕?", " two spaces,\na new line and 日本語 "),
    ("Paris {query}", "Paris is the capital of France."),
]

SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
KALM_INSTRUCTION = "Given a query, retrieve documents that answer the query."

# Heads are 32 wide, the least that vLLM runs on a CPU.
_SIZES = TINY | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TEXT = [SYSTEM, QWEN3_INSTRUCTION, KALM_INSTRUCTION, *map(" ".join, PAIRS), "yes", "no"]


def _train_bpe(splitter, alphabet, texts, special=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=list(special), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    return {"vocab": trained["vocab"], "merges": [tuple(pair) for pair in trained["merges"]]}


def _save(folder, auto_class, config, tokenizer):
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_qwen3(folder, auto_class=AutoModelForCausalLM, model_type="qwen3", **overrides):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Qwen2Tokenizer(**_train_bpe(splitter, splitter.alphabet(), _TEXT))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])  # as in Qwen3, these are not marked special
    sizes = _SIZES | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model(model_type, **(sizes | overrides))
    return _save(folder, auto_class, config, tokenizer)


def save_kalm(folder, **decoder_overrides):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    splitter = pre_tokenizers.Split("▁", "merged_with_next")
    texts = [text.replace(" ", "▁") for text in _TEXT]
    tokenizer = GemmaTokenizer(**_train_bpe(splitter, list(string.printable), texts, special))
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    text = _SIZES | {
        "vocab_size": len(tokenizer),
        "query_pre_attn_scalar": 32,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    encoder = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    config = AutoConfig.for_model(
        "t5gemma2", encoder=encoder, decoder=text | decoder_overrides, initializer_range=0.1
    )
    return _save(folder, AutoModelForSeq2SeqLM, config, tokenizer)


def save_cross_encoder(
    folder, model_type="xlm-roberta", auto_class=AutoModelForSequenceClassification, **overrides
):
    """With a SentencePiece vocabulary, in which the control tokens are ordinary pieces too."""
    words = sorted({f"▁{word}" for text in _TEXT for word in text.split()})
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    vocab += [(piece, -5.0) for piece in ["▁", *string.printable[:94], *words]]
    tokenizer = XLMRobertaTokenizer(vocab=vocab)
    sizes = TINY | {"vocab_size": len(tokenizer), "pad_token_id": 1, "num_labels": 1}
    sizes |= {"max_position_embeddings": 130}
    config = AutoConfig.for_model(model_type, **(sizes | overrides))
    return _save(folder, auto_class, config, tokenizer)


def _open(folder, auto_class):
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), AutoTokenizer.from_pretrained(folder)


def _yes_minus_no(logits, tokenizer):
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    return (logits[0, -1, yes] - logits[0, -1, no]).item()


@torch.inference_mode()
def direct_cross_encoder(folder, pairs, **tokenizer_options):
    model, tokenizer = _open(folder, AutoModelForSequenceClassification)
    inputs = [tokenizer(*pair, return_tensors="pt", **tokenizer_options) for pair in pairs]
    rows = [model(**each).logits[0].tolist() for each in inputs]
    return [row[0] if len(row) == 1 else row[1] - row[0] for row in rows]


def qwen3_prompt(query, document, instruction=QWEN3_INSTRUCTION):
    return (
        f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n"
        f"<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@torch.inference_mode()
def direct_qwen3(folder, pairs, instruction=QWEN3_INSTRUCTION):
    model, tokenizer = _open(folder, AutoModelForCausalLM)
    prompts = [tokenizer(qwen3_prompt(*pair, instruction), return_tensors="pt") for pair in pairs]
    return [_yes_minus_no(model(prompt.input_ids).logits, tokenizer) for prompt in prompts]


@torch.inference_mode()
def direct_kalm(folder, pairs, chunk_size, instruction=KALM_INSTRUCTION):
    model, tokenizer = _open(folder, AutoModelForSeq2SeqLM)

    def ids(text):
        return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids

    margins = []
    for query, document in pairs:
        states = model.get_encoder()(input_ids=ids(f"<Document>: {document}")).last_hidden_state
        pooled = torch.stack([run.mean(dim=1) for run in states.split(chunk_size, dim=1)], dim=1)
        prompt = (
            f"<bos><start_of_turn>user\n{SYSTEM}\n\n<Instruct>: {instruction}\n<Query>: {query}"
            "<end_of_turn>\n<start_of_turn>model\n\n\n\n"
        )
        output = model(encoder_outputs=BaseModelOutput(pooled), decoder_input_ids=ids(prompt))
        margins.append(_yes_minus_no(output.logits, tokenizer))
    return margins
