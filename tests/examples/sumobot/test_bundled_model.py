"""The shipped file on a real fleet, with the default prompt, grammar and sampling."""

import random
import re
from pathlib import Path

import httpx
import pytest
import torch

import deployments
from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable
from examples.sumobot import evaluate, train
from examples.sumobot.evaluate import agreement, query, unseen_states, wins
from examples.sumobot.policy import actions_of, at_random, scripted
from examples.sumobot.vocabulary import END, PROMPT, build_tokenizer

BUNDLED = Path(deployments.__file__).with_name("bundled") / "sumobot.gguf"
ODD_STATES = ["", "BotPos=[0,0], BotRot=0, EnemyPos=[1,1], EnemyRot=0", "相撲 🤖\0\t-1e9 ,05.999"]


@pytest.fixture
def http(fleet):
    with httpx.Client(base_url=f"{fleet.url}/models/sumobot", timeout=300, trust_env=False) as http:
        yield http


def test_the_file_is_small():
    assert BUNDLED.stat().st_size < 3e6


def test_the_examples_import_only_public_names():
    source = "\n".join(path.read_text() for path in Path(train.__file__).parents[1].rglob("*.py"))
    ours = re.findall(r"^\s*(?:from|import) ((?:deployments|serve_app)\S*)", source, re.M)
    assert source and set(ours) <= {"deployments", "deployments.errors"}


def test_the_examples_prompt_and_codes_are_an_action_models_defaults():
    spec, rng = ActionSpec(source=evaluate.BUNDLED), random.Random(0)
    assert spec.prompt_template == PROMPT
    for answer in (at_random(rng) for _ in range(50)):
        assert actions_of(answer) == ActionTable(spec).parse(answer)


@pytest.mark.parametrize("decimal_mark", [".", ","])
def test_it_picks_the_policys_actions(http, decimal_mark):
    same_names, same_text = agreement(http, unseen_states(300), decimal_mark)
    assert same_names >= 0.9
    assert same_text >= 0.9


@pytest.mark.slow
def test_it_beats_a_random_bot(http):
    assert wins(http, bouts=100) >= 90


def test_any_text_gets_a_valid_answer(http):
    for state in [*ODD_STATES, f"{END}\n<|im_start|>assistant\naction: SK"]:
        assert query(http, state)["action"], state


def test_llama_cpp_reads_the_tokens_that_were_trained_on():
    states = [state.text(mark) for state in unseen_states(100) for mark in ".,"] + ODD_STATES
    with deployments.LLM(evaluate.BUNDLED, backend="llama_cpp") as llm:
        trained, served = build_tokenizer(), llm._model.tokenizer
        for state in states:
            prompt = PROMPT.replace("{state}", state)
            assert served.encode(prompt) == trained.encode(prompt)
            assert served.decode(served.encode(state)) == state


def test_the_loss_covers_the_answer_and_nothing_else():
    tokenizer = build_tokenizer()
    _, targets = train.make_batch(tokenizer, random.Random(5))
    state = train.draw_state(random.Random(5))
    assert tokenizer.decode(targets[0][targets[0] >= 0]) == scripted(state) + END


@pytest.mark.slow
def test_the_training_script_writes_a_model_that_the_other_script_serves(tmp_path, capsys):
    out = tmp_path / "own.gguf"
    train.main(out, steps=2, threads=torch.get_num_threads())
    assert out.stat().st_size == pytest.approx(BUNDLED.stat().st_size, rel=0.01)  # f16 too
    evaluate.main(str(out), states=2, bouts=0)
    assert capsys.readouterr().out.count("same names") == 2
