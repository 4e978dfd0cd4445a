"""The chat deployment: a causal language model with its chat template."""

import logging

from deployments.engine.interfaces import Engine, LoadedModel
from deployments.protocol.specs import ChatSpec
from deployments.text_replica import TextReplica

logger = logging.getLogger(__name__)


class Chat(TextReplica[ChatSpec]):
    async def start(self, model: LoadedModel, spec: ChatSpec) -> Engine:
        engine = await super().start(model, spec)
        if self.model.template is None:
            logger.warning(
                "%s has no chat template, so it serves completions only. Set `chat_template`",
                spec.source,
            )
        return engine
