"""Trains a tiny Llama to answer as the scripted policy does, and exports it as GGUF.

python -m examples.sumobot.train OUT.gguf
"""

import cmath
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import typer
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from examples.sumobot.arena import ARENA_RADIUS, BOT_RADIUS, Bot, State
from examples.sumobot.policy import scripted
from examples.sumobot.vocabulary import DECIMALS, END, PROMPT, WHOLE_NUMBERS, build_tokenizer

BATCH_SIZE = 48
LEARNING_RATE = 3e-3
_NO_LOSS = -100


def main(out: Path, steps: int = 4000, seed: int = 0, threads: int = 1) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    tokenizer = build_tokenizer()
    model = build_model(tokenizer)
    train(model, tokenizer, steps, random.Random(seed))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        fleetserve = Path(sys.executable).with_name("fleetserve")
        subprocess.run([fleetserve, "convert", folder, out, "--quantization", "f16"], check=True)
    print(f"wrote {out}: {model.num_parameters()} parameters, {out.stat().st_size} bytes")


def build_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # for a short prompt
        initializer_range=0.06,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    # Near numbers start with near embeddings, so what is learnt of one carries over to the next.
    for spellings in ([WHOLE_NUMBERS], DECIMALS.values()):
        rows = _smooth_rows(len(next(iter(spellings))), config.hidden_size)
        for tokens in spellings:
            ids = tokenizer.convert_tokens_to_ids(tokens)
            model.model.embed_tokens.weight.data[ids] = config.initializer_range * rows
    return model


def train(
    model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast, steps: int, rng: random.Random
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1, 2 * (1 - step / steps))
    )
    for step in range(1, steps + 1):
        ids, targets = make_batch(tokenizer, rng)
        hidden = model.model(ids, use_cache=False).last_hidden_state
        in_answer = targets != _NO_LOSS
        loss = cross_entropy(model.lm_head(hidden[in_answer]), targets[in_answer])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}, {time.process_time():.0f} CPU-seconds")


def make_batch(
    tokenizer: PreTrainedTokenizerFast, rng: random.Random
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fresh examples: their tokens, and at each position of an answer the token that follows."""
    encode = tokenizer.backend_tokenizer.encode
    inputs, targets = [], []
    for _ in range(BATCH_SIZE):
        state = draw_state(rng)
        text = state.text(decimal_mark=rng.choice(".,"))
        text = text.removesuffix(".") if rng.random() < 0.1 else text
        prompt = encode(PROMPT.replace("{state}", text)).ids
        answer = encode(scripted(state) + END).ids
        inputs.append(torch.tensor(prompt + answer[:-1]))
        targets.append(torch.tensor([_NO_LOSS] * (len(prompt) - 1) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(inputs, batch_first=True), pad(targets, batch_first=True, padding_value=_NO_LOSS)


def draw_state(rng: random.Random) -> State:
    """Mostly with the enemy near and ahead, where the policy's decisions lie close together."""
    while True:
        position = cmath.rect(ARENA_RADIUS * rng.random() ** 0.6, rng.uniform(0, math.tau))
        distance = rng.uniform(2 * BOT_RADIUS, rng.choice([3.5, 2 * ARENA_RADIUS]))
        bearing = rng.uniform(0, 360)
        enemy = position + cmath.rect(distance, math.radians(bearing))
        if abs(enemy) <= ARENA_RADIUS:
            off_aim = rng.choice([12, 12, 60, 180]) * rng.uniform(-1, 1)
            return Bot(position, bearing + off_aim).observe(Bot(enemy, 0))


def _smooth_rows(count: int, width: int) -> torch.Tensor:
    """Rows that change gradually: each column is a wave, some slow and some fast."""
    frequencies = torch.logspace(0, 2, width)
    phases = math.tau * torch.rand(width)
    return math.sqrt(2) * torch.cos(torch.linspace(0, 1, count)[:, None] * frequencies + phases)


if __name__ == "__main__":
    typer.run(main)
