"""Two bots in a round arena. The first whose centre leaves it loses.

Angles are degrees, anticlockwise. The console's serve_app/console/ring.js has the same rules,
and a test holds the two together.
"""

import cmath
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

ARENA_RADIUS = 4.73
BOT_RADIUS = 0.5
TURN_DEG_PER_S = 200
ACCELERATION = 9.0
DRAG_PER_S = 3.0
BOUNCE = 0.6
DASH_SPEED = 3.5
DASH_COOLDOWN_S = 1.5
SKILL_MASS = 8.0  # the skill makes a bot this heavy for a while
SKILL_S = 2.5
SKILL_COOLDOWN_S = 6.0
STEP_S = 0.02
STEPS_PER_QUERY = 5
BOUT_S = 30

Actions = Mapping[str, float | None]  # the `action` of an answer from /query


@dataclass(frozen=True)
class State:
    """What a bot knows, rounded as it is sent."""

    angle: float  # to the enemy; positive is left
    closeness: float  # 1 − distance / diameter
    edge: float  # distance from the centre / radius
    outward: float  # 1 when facing straight out

    def text(self, decimal_mark: str = ".") -> str:
        fields = {
            "AngleToEnemy": self.angle,
            "AngleToEnemyScore": math.cos(math.radians(self.angle)),
            "DistanceToEnemyScore": self.closeness,
            "NearBorderArenaScore": self.edge,
            "FacingToArena": self.outward,
        }
        text = ", ".join(f"{name}={value:z.2f}" for name, value in fields.items())
        return text.replace(".", decimal_mark) + "."


@dataclass
class Bot:
    position: complex
    heading: float
    velocity: complex = 0j
    drive_s: float = 0  # still to run
    turn_s: float = 0  # still to run; negative is to the right
    dash_wait_s: float = 0
    skill_wait_s: float = 0

    @property
    def forward(self) -> complex:
        return cmath.rect(1, math.radians(self.heading))

    @property
    def mass(self) -> float:
        return SKILL_MASS if self.skill_wait_s > SKILL_COOLDOWN_S - SKILL_S else 1

    def observe(self, enemy: "Bot") -> State:
        gap = enemy.position - self.position
        return State(
            angle=round(math.degrees(cmath.phase(gap / self.forward)), 2),
            closeness=round(1 - abs(gap) / (2 * ARENA_RADIUS), 2),
            edge=round(abs(self.position) / ARENA_RADIUS, 2),
            outward=round(math.cos(cmath.phase(self.position / self.forward)), 2),
        )

    def obey(self, actions: Actions) -> None:
        """The actions of one answer run together, in place of the last answer's."""
        self.drive_s = actions.get("Accelerate") or 0
        self.turn_s = (actions.get("TurnLeft") or 0) - (actions.get("TurnRight") or 0)
        if "Dash" in actions and self.dash_wait_s <= 0:
            self.velocity += DASH_SPEED * self.forward
            self.dash_wait_s = DASH_COOLDOWN_S
        if "Skill" in actions and self.skill_wait_s <= 0:
            self.skill_wait_s = SKILL_COOLDOWN_S

    def step(self) -> None:
        turned_s, driven_s = max(-STEP_S, min(STEP_S, self.turn_s)), min(STEP_S, self.drive_s)
        self.heading += TURN_DEG_PER_S * turned_s
        self.velocity += ACCELERATION * driven_s * self.forward
        self.velocity *= 1 - DRAG_PER_S * STEP_S
        self.position += self.velocity * STEP_S
        self.turn_s -= turned_s
        self.drive_s -= driven_s
        self.dash_wait_s -= STEP_S
        self.skill_wait_s -= STEP_S


class Bout:
    def __init__(self, rng: random.Random) -> None:
        spot = cmath.rect(rng.uniform(1.5, 3), rng.uniform(0, math.tau))
        # Unequal waits, or two bots with one policy would cancel each other out for ever.
        self.bots = [
            Bot(at, rng.uniform(0, 360), skill_wait_s=rng.uniform(0, SKILL_COOLDOWN_S - SKILL_S))
            for at in (spot, -spot)
        ]
        self.steps = 0

    @property
    def over(self) -> bool:
        return any(self._out()) or self.steps * STEP_S >= BOUT_S

    @property
    def winner(self) -> int | None:
        """The index of the only bot in the arena, if there is just one."""
        out = self._out()
        return out.index(False) if sum(out) == 1 else None

    def states(self) -> tuple[State, State]:
        first, second = self.bots
        return first.observe(second), second.observe(first)

    def play(self, first: Actions, second: Actions) -> None:
        """The 100 ms from one pair of answers to the next."""
        for bot, actions in zip(self.bots, (first, second), strict=True):
            bot.obey(actions)
        for _ in range(STEPS_PER_QUERY):
            if not self.over:
                for bot in self.bots:
                    bot.step()
                _collide(*self.bots)
                self.steps += 1

    def _out(self) -> list[bool]:
        return [abs(bot.position) > ARENA_RADIUS for bot in self.bots]


def _collide(first: Bot, second: Bot) -> None:
    gap = second.position - first.position
    if (overlap := 2 * BOT_RADIUS - abs(gap)) <= 0:
        return
    normal = cmath.rect(1, cmath.phase(gap))
    closing = max(0, ((first.velocity - second.velocity) / normal).real)
    for bot, other, away in ((first, second, -normal), (second, first, normal)):
        mass_ratio = other.mass / (first.mass + second.mass)
        bot.position += mass_ratio * overlap * away
        bot.velocity += mass_ratio * (1 + BOUNCE) * closing * away
