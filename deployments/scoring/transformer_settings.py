"""What sentence-transformers' Transformer module sets, for embedders and rerankers alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deployments.scoring.sentence_files import Section

# For each `transformer_task`: the model's output that is read, and its name from then on.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
_TOKENIZER_KEYS = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens", "legacy"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "fix_mistral_regex"),
    *("bos_token", "eos_token", "cls_token", "sep_token", "pad_token", "unk_token", "mask_token"),
    *("truncation_side", "chat_template"),
)

# The harmless keys. sentence-transformers overwrites the first list with its caller's values.
_HUB_KEYS = (
    *("trust_remote_code", "revision", "subfolder", "token", "cache_dir", "local_files_only"),
)
_RUNTIME_KEYS = (
    *("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_safetensors", "use_kernels"),
    *("attn_implementation", "_attn_implementation", "use_cache", "add_pooling_layer"),
    *("return_dict", "output_hidden_states", "output_attentions", "gradient_checkpointing"),
    *("unpad_inputs", "use_flash_attn", "use_memory_efficient_attention", "reference_compile"),
)
_PADDING_KEYS = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")
_UNREAD_TOKENIZER_KEYS = ("use_fast", "clean_up_tokenization_spaces", "truncation", "max_length")
_OTHER_MEDIA = ("image", "audio", "video")


@dataclass(frozen=True)
class TransformerSettings:
    tokenizer_arguments: Mapping[str, Any] = field(default_factory=dict)
    lower_case: bool = False
    max_tokens: int | None = None  # newer files leave it to the tokenizer's config
    max_tokens_by_role: Mapping[str, int] = field(default_factory=dict)
    template_arguments: Mapping[str, Any] | None = None  # None: no chat template is applied
    has_parts: bool = False  # whether that template takes a message's content as a list
    config_overrides: Section = field(default_factory=lambda: Section("", {}))

    @classmethod
    def read(cls, config: Section, *tasks: str) -> "TransformerSettings":
        """Raises LoadError unless the module runs one of `tasks`, in the usual way."""
        _check_output(config, tasks)
        # These two make transformers' model, where `false` may be the unusual value.
        model = config.section("model_args", "model_kwargs")
        model.refuse_others((*_HUB_KEYS, *_RUNTIME_KEYS), false_is_set=True)
        tokenizer = config.section("tokenizer_args", "processor_kwargs")
        harmless = (*_HUB_KEYS, *_PADDING_KEYS, *_UNREAD_TOKENIZER_KEYS)
        tokenizer.refuse_others(
            (*_TOKENIZER_KEYS, "model_max_length", *harmless), false_is_set=True
        )

        processing = config.section("processing_kwargs")
        call_limit = _limit_of_each_call(processing)
        by_role = {role: config.count(f"{role}_length") for role in ("query", "document")}
        modalities = config.section("modality_config")
        has_template = "message" in modalities.values
        return cls(
            tokenizer_arguments={k: v for k, v in tokenizer.values.items() if k in _TOKENIZER_KEYS},
            lower_case=bool(config.values.get("do_lower_case")),
            max_tokens=call_limit
            or tokenizer.count("model_max_length")
            or config.count("max_seq_length"),
            max_tokens_by_role={role: n for role, n in by_role.items() if n and not call_limit},
            template_arguments=processing.section("chat_template").values if has_template else None,
            has_parts=modalities.section("message").get("format", str) == "structured",
            config_overrides=config.section("config_args", "config_kwargs"),
        )

    def check_config(self, config: Any) -> None:
        """Every backend builds the model from config.json, so an override must agree with it."""
        for key, value in self.config_overrides.values.items():
            is_harmless = key in (*_HUB_KEYS, *_RUNTIME_KEYS) or "dropout" in key
            if not is_harmless and getattr(config, key, None) != value:
                raise self.config_overrides.refusal(key, "Move it to config.json, in a copy")


def _check_output(config: Section, tasks: tuple[str, ...]) -> None:
    task = config.get("transformer_task", str, "feature-extraction")
    if task not in tasks:
        raise config.refusal("transformer_task", f"Use a model whose task is {tasks[0]}")
    output, passed_on_as = _OUTPUTS[task]
    config.require("module_output_name", passed_on_as)
    modalities = config.section("modality_config")
    if modalities.values and modalities.values.keys().isdisjoint(("text", "message")):
        raise config.refusal("modality_config", "Use a model that reads text")
    for modality in (modalities.section("text"), modalities.section("message")):
        modality.refuse_others(("method", "method_output_name", "format"))
        modality.require("method", "forward")
        modality.require("method_output_name", output, [output])


def _limit_of_each_call(processing: Section) -> int | None:
    """`processing_kwargs` go to each call of the tokenizer, and win over every other setting."""
    processing.refuse_others(("text", "common", "chat_template", *_OTHER_MEDIA))
    text, common = processing.section("text"), processing.section("common")
    known = ("max_length", "truncation", "add_special_tokens", "logits_to_keep", *_PADDING_KEYS)
    for arguments in (text, common):
        arguments.refuse_others(known, false_is_set=True)
        arguments.require("add_special_tokens", True)
    return common.count("max_length") or text.count("max_length")
