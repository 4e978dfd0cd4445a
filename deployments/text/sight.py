"""Whether a model takes a conversation's images, and the chat template that shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from deployments.engine.interfaces import LoadedModel, Tokenizer, Vision
from deployments.media.images import NO_TOWER, check_readable
from deployments.protocol.messages import Conversation, Image
from deployments.protocol.specs import TextSpec
from deployments.text.template import ChatTemplate


def count_new_images(conversation: Conversation) -> int:
    """Those that came after the last reply. A reply that is to be continued does not count."""
    *earlier, last = conversation.messages
    unanswered = takewhile(lambda message: message["role"] != "assistant", reversed(earlier))
    return len(Conversation([last, *unanswered]).images)


@dataclass(frozen=True)
class Sight:
    vision: Vision | None = None
    why_blind: str | None = None
    template: ChatTemplate | None = None

    @classmethod
    def of(cls, loaded: LoadedModel) -> Self:
        return cls(loaded.vision, None if loaded.vision else loaded.info.vision_reason)

    def through(
        self, template: ChatTemplate | None, tokenizer: Tokenizer, spec: TextSpec
    ) -> "Sight":
        """Some checkpoints have a template for text, and another for their image processor."""
        if not self.vision:
            return self
        other = not spec.chat_template and getattr(tokenizer, "processor_template", None)
        if other and not (template and template.shows_images):
            template = ChatTemplate(other, tokenizer, self.vision.tokens)
        if template and template.shows_images:
            return Sight(self.vision, None, template)
        return Sight(why_blind="it has no chat template that shows images")

    def check(self, images: Sequence[Image], spec: TextSpec) -> None:
        why_blind = None if self.vision else self.why_blind or NO_TOWER
        check_readable([image.where for image in images], spec, why_blind)
