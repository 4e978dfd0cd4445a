import random
import string

import pytest
from llguidance import LLMatcher, LLTokenizer

from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable

SUMO = ActionSpec(source="any")
OVERLAPPING = ActionSpec(
    source="any",
    actions={
        "go": {"name": "Go", "timed": True},
        "go_back": {"name": "Back"},
        "g": {"name": "Guard"},
    },
    max_actions=1,
)
WORDY = ActionSpec(source="any", actions={"A" * 20: {"name": "Long", "timed": True}}, max_actions=4)
BYTES = LLTokenizer("byte")


def admits(spec, text):
    matcher = LLMatcher(BYTES, ActionTable(spec).grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" SK, DS, FWD0.11", [("Skill", None), ("Dash", None), ("Accelerate", 0.11)]),
        ("TL0.85", [("TurnLeft", 0.85)]),
        ("tr 1.5,sk", [("TurnRight", 1.5), ("Skill", None)]),
        ("TL0.10, DS, TL0.30", [("TurnLeft", 0.3), ("Dash", None)]),
        ("DS\nSK", [("Dash", None)]),
        ("try again", []),
        ("FWD1.2.3, DS", [("Dash", None)]),
        ("FWD, TL-1, TRnan, ſk", []),
        ("FWD" + "9" * 400, []),
        ("", []),
    ],
)
def test_parse(text, expected):
    assert list(ActionTable(SUMO).parse(text).items()) == expected


@pytest.mark.parametrize("text", [" SK", " TL0.85", " SK, DS, FWD0.11"])
def test_grammar_admits_valid_answers(text):
    assert admits(SUMO, text)


@pytest.mark.parametrize(
    "text", ["", " ", "SK", " SK,", " SK,DS", " FWD", " FWD0.1", " SK0.10", " SK, SK, SK, SK"]
)
def test_grammar_refuses_the_rest(text):
    assert not admits(SUMO, text)


def test_one_code_may_start_another():
    assert all(admits(OVERLAPPING, text) for text in (" g", " go1.00", " go_back"))
    assert not admits(OVERLAPPING, " g, g")
    assert ActionTable(OVERLAPPING).parse(" go_back") == {"Back": None}


@pytest.mark.parametrize("spec", [SUMO, OVERLAPPING, WORDY])
def test_every_walk_through_the_grammar_parses_and_fits(spec):
    table, rng = ActionTable(spec), random.Random(0)
    for _ in range(100):
        matcher, tokens = LLMatcher(BYTES, table.grammar), []
        while BYTES.eos_token not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(rng.choice(allowed))
            matcher.consume_token(tokens[-1])
        text = bytes(tokens[:-1]).decode()
        codes = [item.strip(string.digits + ". ") for item in text.split(",")]
        assert list(table.parse(text)) == list(dict.fromkeys(spec.actions[c].name for c in codes))
        assert len(tokens) <= table.max_tokens


def test_the_token_limit_grows_only_when_it_must():
    assert ActionTable(SUMO).max_tokens == 50
    assert ActionTable(WORDY).max_tokens == len(" " + ", ".join(["A" * 20 + "0.00"] * 4)) + 1
