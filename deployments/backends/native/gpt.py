"""The native GPT: a pre-norm GPT-2 with learned positions, over the paged KV cache.

Its tensors have GPT-2's names, without the `transformer.` prefix, and are stored out × in.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import gelu

from deployments.executors.batch import Batch


@dataclass(frozen=True)
class GptConfig:
    vocab_size: int
    block_size: int  # the context, in tokens
    n_layer: int
    n_head: int
    n_embd: int
    n_inner: int
    gelu_approximation: Literal["none", "tanh"]
    norm_eps: float


class Attention(nn.Module):
    def __init__(self, config: GptConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.n_head = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.c_attn(x).unflatten(1, (3, self.n_head, -1))  # [tokens, 3, heads, head size]
        query, key, value = qkv.unbind(1)
        return self.c_proj(batch.attend(self.layer, query, key, value).flatten(1))


class Mlp(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.approximation = config.gelu_approximation
        self.c_fc = nn.Linear(config.n_embd, config.n_inner)
        self.c_proj = nn.Linear(config.n_inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(gelu(self.c_fc(x), approximate=self.approximation))


class Block(nn.Module):
    def __init__(self, config: GptConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    def forward(self, batch: Batch) -> Tensor:  # [wanted rows, vocab]
        x = self.wte(batch.token_ids) + self.wpe(batch.positions)  # [tokens, n_embd]
        for block in self.h:
            x = block(x, batch)
        return self.lm_head(self.ln_f(x[batch.logit_rows]))
