import random

import pytest

from examples.sumobot.arena import ARENA_RADIUS, BOT_RADIUS, Bot, Bout, State
from examples.sumobot.policy import scripted


def bout_of(*bots):
    bout = Bout(random.Random(0))
    bout.bots = list(bots)
    return bout


def test_a_state_is_written_as_the_game_writes_it():
    state = State(angle=8.11, closeness=0.81, edge=0.19, outward=-0.98)
    assert state.text() == (
        "AngleToEnemy=8.11, AngleToEnemyScore=0.99, DistanceToEnemyScore=0.81, "
        "NearBorderArenaScore=0.19, FacingToArena=-0.98."
    )
    assert state.text(",").endswith("NearBorderArenaScore=0,19, FacingToArena=-0,98.")


def test_left_is_positive_and_distances_are_scaled_by_the_arena():
    bot, enemy = Bot(ARENA_RADIUS / 2 + 0j, heading=90), Bot(-ARENA_RADIUS / 2 + 0j, heading=180)
    assert bot.observe(enemy) == State(angle=90, closeness=0.5, edge=0.5, outward=0)
    assert enemy.observe(bot).outward == 1


def test_a_turn_lasts_its_seconds_at_200_degrees_a_second():
    bout = bout_of(Bot(2j, 0), Bot(-2j, 0))
    bout.play({"TurnLeft": 0.85}, {"TurnRight": 0.03})
    assert [bot.heading for bot in bout.bots] == pytest.approx([20, -6])


def test_the_skill_wins_a_shoving_match():
    bout = bout_of(Bot(-BOT_RADIUS + 2j, 0), Bot(BOT_RADIUS + 2j, 180))
    while not bout.over:
        bout.play({"Accelerate": 0.3, "Skill": None}, {"Accelerate": 0.3})
    assert bout.winner == 0


def test_idle_bots_draw():
    bout = Bout(random.Random(0))
    while not bout.over:
        bout.play({}, {})
    assert bout.winner is None


@pytest.mark.parametrize(
    ("state", "answer"),
    [
        (State(170, 0.5, 0.2, 0), " TL0.85"),
        (State(-20, 0.5, 0.2, 0), " TR0.10, FWD0.10"),
        (State(-20, 0.5, 0.9, 0.5), " TR0.10"),
        (State(3, 0.88, 0.2, 0), " SK, DS, FWD0.30"),
        (State(3, 0.88, 0.9, 0.5), " FWD0.10"),
        (State(3, 0.75, 0.9, -0.5), " DS, FWD0.30"),
    ],
)
def test_the_policy(state, answer):
    assert scripted(state) == answer
