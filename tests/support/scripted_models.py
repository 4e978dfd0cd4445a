"""Models that write a fixed reply, and a way to serve one in this process.

A one-layer Llama whose attention and MLP give zero is a table from a token to the next. So the
tokens of a script must all differ: a piece that repeats is joined with the next into a new token.
"""

import json
import re
from contextlib import asynccontextmanager
from itertools import pairwise

import openai
import torch
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel

from deployments.backends.hf import generate
from deployments.protocol.specs import ChatSpec
from deployments.text.model import TextModel
from tests.support.models import cpu_share, tiny_model
from tests.support.reply_formats import MARKERS
from tests.support.stand_in_fleet import CountingReplica, model_on, serving

_END = "<|im_end|>"


def save_scripted_model(folder, template, *scripts, markers=MARKERS, after="", **tokenizer_config):
    """It writes the first script. Returns for each script the `logit_bias` that selects it.

    `after` is a marker that both ends the prompt and is in a script.
    """
    to_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {text: i for i, text in enumerate(sorted(ByteLevel.alphabet()))}
    special = ["<|im_start|>", _END, *markers]
    vocabulary |= {text: i for i, text in enumerate(special, len(vocabulary))}
    used, chains = {after}, []
    for script in scripts:
        chains.append(chain := [])
        piece = ""
        for part in re.findall(f"{'|'.join(map(re.escape, markers))}|(?s:.)", script):
            if part in special and part not in used and len(piece) > 1 and piece not in used:
                chain.append(piece)
                piece = ""
            piece += part
            if piece not in used and (piece in special or len(piece) > 4):
                chain.append(piece)
                piece = ""
            used.update(chain)
        chain[-1] += piece
    chains = [
        [
            vocabulary.setdefault(
                piece if piece in special else to_bytes.pre_tokenize_str(piece)[0][0],
                len(vocabulary),
            )
            for piece in [*chain, _END]
        ]
        for chain in chains
    ]

    tokenizer = Tokenizer(models.BPE(vocabulary, []))  # no merges: no prompt has a script's pieces
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "chat_template": template}
    config |= {"bos_token": "<|im_start|>", "eos_token": _END, **tokenizer_config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    _bigram_model(chains, len(vocabulary), vocabulary[_END]).save_pretrained(folder)
    return [{str(chain[0]): 10} for chain in chains]


@torch.no_grad()
def _bigram_model(chains, vocab_size, end):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    model = tiny_model("llama", vocab_size=vocab_size, eos_token_id=end, **sizes)
    layer, embedding, head = model.model.layers[0], model.model.embed_tokens, model.lm_head
    for module in (layer.self_attn.o_proj, layer.mlp.down_proj, embedding, head):
        module.weight.zero_()
    embedding.weight[:, 0], head.weight[chains[0][0], 0] = 1, 0.3  # after any other token
    steps = [step for chain in chains for step in pairwise(chain)]
    for column, (token, following) in enumerate(steps, 1):
        embedding.weight[token, 0], embedding.weight[token, column] = 0, 1
        head.weight[following, column] = 10
    return model


class TextModelReplica(CountingReplica):
    def __init__(self, name, model):
        super().__init__(name)
        self._generate = model.generate


@asynccontextmanager
async def serving_folder(folder, **settings):
    """An `openai` client of the real application, router and engine. It has the `text_model`."""
    spec = ChatSpec(source=str(folder), **settings)
    share = cpu_share(max_context=8192, kv_tokens=8192, max_concurrency=4, kernels="plain")
    model = TextModel(generate.load(spec, share), spec, share)
    try:
        async with serving(model_on(replica := TextModelReplica("a", model))) as http:
            url = str(http.base_url.join("/v1"))
            async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
                client.text_model, client.requests = model, replica.requests
                yield client
    finally:
        model.engine.close()
