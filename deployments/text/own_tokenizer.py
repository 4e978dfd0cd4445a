"""A base model's tokenizer, with the chat template and end tokens that an adapter was given."""

from copy import copy

from deployments.adapters.lora import OwnText
from deployments.adapters.peft_config import OWN_MODEL
from deployments.engine.interfaces import Tokenizer
from deployments.errors import AdapterRefused
from deployments.protocol.messages import AdapterRef


def own_tokenizer(base: Tokenizer, ref: AdapterRef, text: OwnText) -> Tokenizer:
    """The base model's itself, if nothing differs. The two share a vocabulary."""
    ids = {}
    for role, token in text.template_tokens.items():
        control = base.control_tokens.get(token)
        ids[role] = base.encode(token) if control is None else [control]
        if len(ids[role]) != 1:
            cause = f"its {role} {token[:40]} is not in the base model's vocabulary. {OWN_MODEL}"
            raise AdapterRefused.because(ref.name, cause)
    own = copy(base)
    own.chat_template = text.chat_template or base.chat_template
    own.template_tokens = {**base.template_tokens, **text.template_tokens}
    own.eos_ids = base.eos_ids | text.eos_ids | {*ids.get("eos_token", ())}
    names = "chat_template", "template_tokens", "eos_ids"
    return base if all(getattr(own, name) == getattr(base, name) for name in names) else own
