"""Opens a model's config and tokenizer, as sentence-transformers' files say, for every backend."""

from pathlib import Path
from typing import Any

from tokenizers import normalizers
from transformers import AutoConfig, AutoTokenizer

from deployments.errors import LoadError
from deployments.protocol.budgets import OFFSET_POSITIONS
from deployments.protocol.specs import BaseSpec, Share
from deployments.scoring.transformer_settings import TransformerSettings


def read_config(folder: Path, spec: BaseSpec) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {spec.source}: {error}") from error


def read_tokenizer(folder: Path, spec: BaseSpec, settings: TransformerSettings) -> Any:
    """Its `model_max_length` is the limit in tokens that the model's files give."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=spec.trust_remote_code, **settings.tokenizer_arguments
        )
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"cannot read the tokenizer of {spec.source}: {error}") from error
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{spec.source} has no tokenizer.json")
    if settings.lower_case:
        backend = tokenizer.backend_tokenizer
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    tokenizer.model_max_length = settings.max_tokens or int(tokenizer.model_max_length)
    return tokenizer


def most_tokens(config: Any, share: Share) -> int:
    """The longest input that the model has positions for, and its share has memory for."""
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if positions and config.model_type in OFFSET_POSITIONS:
        positions -= config.pad_token_id + 1
    return min(share.max_context, positions or share.max_context)


def architecture_of(config: Any) -> str:
    return (config.architectures or [""])[0]
