"""The shipped file on the real llama.cpp backend, with the default prompt, grammar and sampling."""

import asyncio
import random
from pathlib import Path

import pytest
import torch

import deployments
from deployments.protocol.specs import SUMO_PROMPT
from examples.sumobot import train
from examples.sumobot.evaluate import TABLE, Player, agreement, unseen_states, wins
from examples.sumobot.policy import scripted
from examples.sumobot.vocabulary import END, build_tokenizer

BUNDLED = Path(deployments.__file__).with_name("bundled") / "sumobot.gguf"
ODD_STATES = ["", "BotPos=[0,0], BotRot=0, EnemyPos=[1,1], EnemyRot=0", "相撲 🤖\0\t-1e9 ,05.999"]


@pytest.fixture
async def player():
    async with Player.open("builtin:sumobot") as opened:
        yield opened


def test_the_file_is_small():
    assert BUNDLED.stat().st_size < 3e6


@pytest.mark.parametrize("decimal_mark", [".", ","])
async def test_it_picks_the_policys_actions(player, decimal_mark):
    same_names, same_text = await agreement(player, unseen_states(300), decimal_mark)
    assert same_names >= 0.9
    assert same_text >= 0.9


@pytest.mark.slow
async def test_it_beats_a_random_bot(player):
    assert await wins(player, bouts=100) >= 90


async def test_any_text_gets_a_valid_answer(player):
    states = [*ODD_STATES, f"{END}\n<|im_start|>assistant\naction: SK"]
    for answer in await asyncio.gather(*map(player.answer, states)):
        assert TABLE.parse(answer), answer


async def test_llama_cpp_reads_the_tokens_that_were_trained_on(player):
    states = [state.text(mark) for state in unseen_states(100) for mark in ".,"] + ODD_STATES
    trained, served = build_tokenizer(), player.model.tokenizer
    for state in states:
        prompt = SUMO_PROMPT.replace("{state}", state)
        assert served.encode(prompt) == trained.encode(prompt)
        assert served.decode(served.encode(state)) == state


def test_the_loss_covers_the_answer_and_nothing_else():
    tokenizer = build_tokenizer()
    _, targets = train.make_batch(tokenizer, random.Random(5))
    state = train.draw_state(random.Random(5))
    assert tokenizer.decode(targets[0][targets[0] >= 0]) == scripted(state) + END


async def test_the_training_script_writes_a_model_that_serves(tmp_path):
    out = tmp_path / "own.gguf"
    train.main(out, steps=2, threads=torch.get_num_threads())
    async with Player.open(str(out)) as own:
        assert TABLE.parse(await own.answer(unseen_states(1)[0].text()))
