"""The action deployment: a game state in, a list of action codes out, held to a grammar."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from deployments.engine.interfaces import Engine, LoadedModel
from deployments.protocol.messages import Constraint, Delta, GameState, GenerateRequest
from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable
from deployments.text_replica import TextReplica


class Action(TextReplica[ActionSpec]):
    async def start(self, model: LoadedModel, spec: ActionSpec) -> Engine:
        self._table = ActionTable(spec)
        engine = await super().start(model, spec)
        # Proves that the grammar compiles, and leaves the template's opening in the prefix cache.
        await self.model.complete(self._constrain(GenerateRequest(GameState(""))))
        return engine

    def reply(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        is_query = isinstance(request.prompt, GameState)
        return self.model.generate(self._constrain(request) if is_query else request)

    def _constrain(self, request: GenerateRequest) -> GenerateRequest:
        grammar = Constraint("lark", self._table.grammar, "state")
        return replace(request, constraint=grammar, max_tokens=self._table.max_tokens)
