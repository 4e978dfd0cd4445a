"""The scripted policy that the model learns, and a random opponent. Both answer in codes."""

import random
import re

from examples.sumobot.arena import TURN_DEG_PER_S, Actions, State

AIMED_DEG = 10
AHEAD_DEG = 45
DASH_CLOSENESS = 0.7
SKILL_CLOSENESS = 0.85
BRINK_EDGE = 0.75
NAMES = {"SK": "Skill", "DS": "Dash", "FWD": "Accelerate", "TL": "TurnLeft", "TR": "TurnRight"}


def scripted(state: State) -> str:
    """Face the enemy, close in and ram it, but never rush towards a near border."""
    at_brink = state.edge >= BRINK_EDGE and state.outward >= 0
    if abs(state.angle) >= AIMED_DEG:
        turn = f"{'TL' if state.angle > 0 else 'TR'}{abs(state.angle) / TURN_DEG_PER_S:.2f}"
        return f" {turn}" if at_brink or abs(state.angle) >= AHEAD_DEG else f" {turn}, FWD0.10"
    if at_brink:
        return " FWD0.10"
    if state.closeness >= SKILL_CLOSENESS:
        return " SK, DS, FWD0.30"
    return " DS, FWD0.30" if state.closeness >= DASH_CLOSENESS else " FWD0.30"


def at_random(rng: random.Random) -> str:
    """One to three different actions, each timed one for up to a second."""
    codes = ["SK", "DS", *(f"{code}{rng.random():.2f}" for code in ("FWD", "TL", "TR"))]
    return " " + ", ".join(rng.sample(codes, rng.randint(1, 3)))


def actions_of(answer: str) -> Actions:
    """One of these answers, as /query would give it."""
    codes = re.findall(r"([A-Z]+)([0-9.]*)", answer)
    return {NAMES[code]: float(seconds) if seconds else None for code, seconds in codes}
