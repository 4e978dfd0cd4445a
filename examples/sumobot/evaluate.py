"""Scores an action model against the scripted policy and a random bot, in one process.

python -m examples.sumobot.evaluate [SOURCE]
"""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import typer

from deployments.backends.llama import generate as llama
from deployments.protocol.messages import Constraint, GameState, GenerateRequest
from deployments.protocol.specs import ActionSpec
from deployments.sizing.shares import standalone_share
from deployments.text.action_table import ActionTable
from deployments.text.model import TextModel
from examples.sumobot.arena import Bout, State
from examples.sumobot.policy import at_random, scripted

BUNDLED = "builtin:sumobot"
TABLE = ActionTable(ActionSpec(source=BUNDLED))


class Player:
    """Answers as /query does: the same prompt, grammar, sampling, engine and backend."""

    def __init__(self, model: TextModel) -> None:
        self.model = model
        self._seeds = itertools.count()

    @classmethod
    @asynccontextmanager
    async def open(cls, source: str) -> AsyncIterator["Player"]:
        spec = ActionSpec(source=source)
        share = replace(await asyncio.to_thread(standalone_share, spec), threads=1)
        model = TextModel(await asyncio.to_thread(llama.load, spec, share), spec, share)
        try:
            yield cls(model)
        finally:
            model.engine.close()

    async def answer(self, state: str) -> str:
        grammar, sampling = Constraint("lark", TABLE.grammar, "state"), {"seed": next(self._seeds)}
        request = GenerateRequest(GameState(state), sampling, TABLE.max_tokens, constraint=grammar)
        return (await self.model.complete(request)).text


def unseen_states(count: int) -> list[State]:
    """From bouts of the policy against a random bot, seen by both. Training plays no bouts."""
    rng, states = random.Random("unseen"), set[State]()
    while len(states) < 4 * count:
        bout = Bout(rng)
        while not bout.over:
            states.update(both := bout.states())
            bout.play(TABLE.parse(scripted(both[0])), TABLE.parse(at_random(rng)))
    return rng.sample(sorted(states, key=State.text), count)


async def agreement(player: Player, states: Sequence[State], mark: str) -> tuple[float, float]:
    """The shares of answers with the policy's action names in order, and with its very text."""
    answers = await asyncio.gather(*(player.answer(state.text(mark)) for state in states))
    pairs = list(zip(answers, map(scripted, states), strict=True))
    same_names = sum(list(TABLE.parse(got)) == list(TABLE.parse(want)) for got, want in pairs)
    return same_names / len(pairs), sum(got == want for got, want in pairs) / len(pairs)


async def wins(player: Player, bouts: int) -> int:
    """Against the random bot. The bouts are played at once, so their queries are batched."""

    async def play(rng: random.Random) -> bool:
        bout = Bout(rng)
        while not bout.over:
            answer = await player.answer(bout.states()[0].text())
            bout.play(TABLE.parse(answer), TABLE.parse(at_random(rng)))
        return bout.winner == 0

    return sum(await asyncio.gather(*(play(random.Random(seed)) for seed in range(bouts))))


def main(source: str = typer.Argument(BUNDLED), states: int = 2000, bouts: int = 100) -> None:
    async def report() -> None:
        async with Player.open(source) as player:
            for mark in ".,":
                names, text = await agreement(player, unseen_states(states), mark)
                print(f"decimal mark '{mark}': same names {names:.2%}, same text {text:.2%}")
            print(f"won {await wins(player, bouts)} of {bouts} bouts against a random bot")

    asyncio.run(report())


if __name__ == "__main__":
    typer.run(main)
