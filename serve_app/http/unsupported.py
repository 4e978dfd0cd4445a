"""The request fields that no route applies, although a client would rely on them.

A field that a body declares is applied. One that is listed here is refused, unless it is null or
has a value that asks for nothing. Any other is a hint or unknown, and is ignored. A test holds
every field of the official SDKs to be in one of the three groups.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from deployments.errors import InvalidRequest

CODE = "unsupported_parameter"


@dataclass(frozen=True)
class Refusal:
    remedy: str
    is_harmless: Callable[[Any], bool]


Fields = Mapping[str, Refusal]


def refuse(body: BaseModel, fields: Fields) -> None:
    """`body` must keep the fields that it does not declare."""
    sent = body.model_extra or {}
    for name in sorted(sent.keys() & fields.keys()):
        if sent[name] is not None and not fields[name].is_harmless(sent[name]):
            raise InvalidRequest(f"is not supported; {fields[name].remedy}", name, CODE)


def _unless(*harmless: Any, remedy: str = "leave it out") -> Refusal:
    return Refusal(remedy, lambda value: value in harmless)


def _if_positive(remedy: str) -> Refusal:
    return Refusal(remedy, lambda value: isinstance(value, int | float) and value <= 0)


def _if_it_has(key: str, remedy: str) -> Refusal:
    return Refusal(remedy, lambda value: not (isinstance(value, dict) and value.get(key)))


_SAMPLE = "use temperature, top_p, top_k, min_p and the penalties"
_CONSTRAIN = "use response_format or structured_outputs"
_TOKENIZE = "use /tokenize"

_TEMPLATE = {"chat_template": _unless(remedy="set chat_template in the model's config")}
# Where Ollama, SGLang, llama.cpp and vLLM take pictures, and vLLM their processing.
_IMAGES = {
    name: _unless([], {}, remedy="put each image in the content of a chat message")
    for name in ("images", "image_data", "multi_modal_data")
} | {"mm_processor_kwargs": _unless({}), "media_io_kwargs": _unless({})}
_OPENAI = {
    "audio": _unless(),
    "modalities": _unless(["text"]),
    "moderation": _unless(),
    "web_search_options": _unless(),
    "verbosity": _unless("medium"),
    "functions": _unless([], remedy="use tools"),
    "function_call": _unless("none", remedy="use tool_choice"),
    "suffix": _unless(""),
    "echo": _unless(False, remedy="use /v1/completions"),
}
_VLLM = _TEMPLATE | {
    "use_beam_search": _unless(False, remedy=_SAMPLE),
    "length_penalty": _unless(1, remedy=_SAMPLE),
    "repetition_detection": _unless({}, remedy=_SAMPLE),
    "logits_processors": _unless([], remedy="use logit_bias"),
    "allowed_token_ids": _unless(remedy="use logit_bias"),
    "bad_words": _unless([], remedy="use logit_bias"),
    "guided_grammar": _unless(remedy=_CONSTRAIN),
    "structural_tag": _unless(remedy=_CONSTRAIN),
    "watermarking": _unless(False),
    "truncation_side": _unless("left"),
    "include_reasoning": _unless(True),
    "thinking_token_budget": _unless(-1, remedy="use reasoning_effort"),
    "prompt_logprobs": _unless(remedy="use echo and logprobs on /v1/completions"),
    "logprob_token_ids": _unless([], remedy="use top_logprobs"),
    "return_token_ids": _unless(False, remedy=_TOKENIZE),
    "return_tokens_as_token_ids": _unless(False, remedy=_TOKENIZE),
    "return_token_offsets": _unless(False),
    "return_prompt_text": _unless(False, remedy="use /tokenize and /detokenize"),
    "prompt_embeds": _unless(),
    "documents": _unless([], remedy="put them in a message"),
    "cache_salt": _unless("", remedy="each named API key has a prefix cache of its own"),
    "kv_transfer_params": _unless({}),
    "ec_transfer_params": _unless({}),
    "vllm_xargs": _unless({}),
}
# Settings that only tune a sampler, such as `dry_base`, do nothing while that sampler is off.
_LLAMA_CPP = {
    "grammar": _unless("", remedy=_CONSTRAIN),
    "json_schema": _unless(remedy="use response_format"),
    "n_predict": _unless(-1, remedy="use max_tokens"),
    "n_cmpl": _unless(1, remedy="use n"),
    "n_probs": _unless(0, remedy="use logprobs"),
    "n_indent": _unless(0),
    "t_max_predict_ms": _if_positive("use deadline_ms"),
    "repeat_penalty": _unless(1, remedy="use repetition_penalty"),
    "typical_p": _unless(1, remedy=_SAMPLE),
    "tfs_z": _unless(1, remedy=_SAMPLE),
    "mirostat": _unless(0, remedy=_SAMPLE),
    "mirostat_mode": _unless(0, remedy=_SAMPLE),
    "top_n_sigma": _if_positive(_SAMPLE),
    "xtc_probability": _if_positive(_SAMPLE),
    "dynatemp_range": _if_positive(_SAMPLE),
    "dry_multiplier": _if_positive(_SAMPLE),
    "adaptive_target": _if_positive(_SAMPLE),
    "logit_bias_type": _unless("input_ids", remedy="key logit_bias by token id"),
    "post_sampling_probs": _unless(False),
    "return_tokens": _unless(False, remedy=_TOKENIZE),
    "response_fields": _unless([]),
    "lora": _unless([], remedy="serve the adapter as a model"),
    "reasoning_format": _unless("auto", "deepseek", remedy="read reasoning_content"),
    "thinking_budget_tokens": _unless(-1, remedy="use reasoning_effort"),
    "reasoning_budget_tokens": _unless(-1, remedy="use reasoning_effort"),
    "parse_tool_calls": _unless(True),
}

GENERATION: Fields = _IMAGES | _OPENAI | _VLLM | _LLAMA_CPP
RESPONSES: Fields = {
    **GENERATION,
    "conversation": _unless("", remedy="use previous_response_id, or send the whole history"),
    "prompt": _unless("", {}, remedy="send its text as instructions"),
    "background_options": _if_it_has("continuation_id", "use previous_response_id"),
    "top_logprobs": _unless(0, remedy="use /v1/chat/completions"),
    "include": Refusal(
        "for logprobs, use /v1/chat/completions",
        lambda value: not (isinstance(value, list) and "message.output_text.logprobs" in value),
    ),
    "previous_input_messages": _unless([], remedy="use input"),
    "enable_response_messages": _unless(False),
}
COUNT_TOKENS: Fields = (
    _TEMPLATE
    | _IMAGES
    | {
        "mcp_servers": _unless(
            [], remedy="this server runs no tool. Send each with its input_schema"
        ),
        "thread": _if_it_has("previous_message_id", "send the whole history"),
    }
)
MESSAGES: Fields = {
    **GENERATION,
    **COUNT_TOKENS,
    "container": _unless(remedy="this server runs no code"),
    "compaction": _unless(remedy="ask for a summary in a user turn"),
    "resumption": _if_it_has("token", "send the reply so far as a last assistant turn"),
}
TOKENIZE: Fields = (
    _TEMPLATE
    | _IMAGES
    | {
        "documents": _VLLM["documents"],
        "return_token_strs": _unless(False, remedy="use /detokenize"),
        "with_pieces": _unless(False, remedy="use /detokenize"),
    }
)
