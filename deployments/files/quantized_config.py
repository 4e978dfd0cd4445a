"""What a GPTQ, AWQ, compressed-tensors or FP8 checkpoint's config says of its layers.

The plan calls this, so it imports no torch. `quantized_tensors` reads the layers themselves.
Which layers were left as floats is told by the tensors, so no list of ignored layers is read.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from deployments.files.model_config import Config, text_config
from deployments.files.sources import Source

Packing = Literal["gptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "float-quantized"]

GPTQ_KEYS = {
    *("bits", "group_size", "sym", "desc_act", "checkpoint_format", "version", "format"),
    *("pack_dtype", "dynamic", "lm_head", "method", "data_type"),
    # Which layers were quantised, how they were calibrated, and which kernels the maker used.
    *("modules_in_block_to_quantize", "modules_to_not_convert", "to_quant_block_names"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "meta", "dataset"),
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "tokenizer"),
    *("act_group_aware", "model_name_or_path", "model_file_base_name", "model_seqlen"),
    *("batch_size", "pad_token_id", "max_input_length", "cache_block_outputs", "backend"),
    *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "pack_impl"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
    *("autoround_version", "provider", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp"),
    *("enable_minmax_tuning", "enable_quanted_input", "enable_norm_bias_tuning"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage", "scale_dtype"),
}
FP8_KEYS = {
    *("weight_block_size", "activation_scheme", "modules_to_not_convert", "ignored_layers"),
    *("fmt", "scale_fmt", "store_dtype", "is_checkpoint_fp8_serialized", "dequantize"),
    *("weight_per_tensor", "act_per_tensor", "kv_cache_scheme", "kv_cache_quant_algo"),
}
_COMPRESSED_KEYS = {
    *("config_groups", "format", "quantization_status", "ignore", "kv_cache_scheme", "version"),
    *("global_compression_ratio", "run_compressed", "sparsity_config"),
}
_GROUP_KEYS = {"targets", "weights", "format", "input_activations", "output_activations"}
_WEIGHTS_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_FORMAT_KEYS = ("checkpoint_format", "format", "version")  # three tools' names for one setting
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_GROUP_STEP = 32  # the kernels' block


class Unsupported(ValueError):
    """The readers would not apply this config exactly. The message says why, in a few words."""


@dataclass(frozen=True)
class Layout:
    """How a quantised layer is stored."""

    packing: Packing
    bits: int
    block: tuple[int | None, int | None]  # outputs and inputs that share a scale; None for all
    is_symmetric: bool = True
    has_act_order: bool = False  # a group's inputs are not neighbours


@dataclass(frozen=True)
class Scheme:
    default: Layout | None
    overrides: tuple[tuple[re.Pattern[str], Layout], ...] = ()  # the first match counts

    @property
    def layouts(self) -> set[Layout]:
        return {layout for _, layout in self.overrides} | {*filter(None, [self.default])}

    @property
    def stays_quantized(self) -> bool:
        """False if any layer is FP8, which is expanded to floats."""
        return all(layout.packing != "float-quantized" for layout in self.layouts)

    def layout_of(self, module: str) -> Layout | None:
        """The layout that this layer has, if it is quantised."""
        return next((own for names, own in self.overrides if names.match(module)), self.default)


def with_side_file(config: Config, source: Source, tensors: Collection[str]) -> Config:
    """config.json, with the settings that AutoGPTQ and AutoAWQ once kept in a file beside it.

    The tensors' names tell a float model, which may have kept that file from its base.
    """
    is_packed = any(name.endswith(".qweight") for name in tensors)
    if not is_packed or text_config(config).get("quantization_config"):
        return config
    if not (name := min(_SIDE_FILES.keys() & source.list_files(), default=None)):
        return config
    side = {_OLD_NAMES.get(key, key): value for key, value in source.read_json(name).items()}
    return {**config, "quantization_config": {"quant_method": _SIDE_FILES[name], **side}}


def scheme_of(config: Config) -> Scheme | None:
    """That of a model's config.json, if it is quantised in a way that is read here."""
    try:
        return read_scheme(text_config(config).get("quantization_config") or {})
    except Unsupported:
        return None


def read_scheme(quantization_config: Mapping[str, Any]) -> Scheme:
    """Raises Unsupported."""
    settings = _table(quantization_config, "quantization_config")
    match method := str(settings.pop("quant_method", None)).lower():
        case "gptq" | "awq":
            return _gptq_or_awq(settings, method)
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "fp8":
            _check_keys(settings, FP8_KEYS)
            block = settings.get("weight_block_size")
            return Scheme(Layout("float-quantized", 8, _block(block) if block else (None, None)))
    raise Unsupported(f"its quant_method is {method}")


def _gptq_or_awq(settings: dict[str, Any], method: str) -> Scheme:
    """GPTQModel's `dynamic` gives other settings to the layers that a pattern matches."""
    overrides = [
        (_pattern(pattern.removeprefix("+:")), settings | _table(own, "dynamic"))
        for pattern, own in _table(settings.get("dynamic") or {}, "dynamic").items()
        if not pattern.startswith("-:")  # left as floats
    ]
    read = _gptq_layout if method == "gptq" else _awq_layout
    return Scheme(read(settings), tuple((names, read(own)) for names, own in overrides))


def _gptq_layout(settings: Mapping[str, Any]) -> Layout:
    _check_keys(settings, GPTQ_KEYS | {"mse"})
    _choice(settings, "pack_dtype", "int32")
    _choice(settings, "data_type", "int")
    formats = {_choice(settings, key, "gptq", "gptq_v2") for key in _FORMAT_KEYS if key in settings}
    if len(formats) > 1:
        raise Unsupported("its format is both gptq and gptq_v2")
    size = _group_size(settings.get("group_size", 128))
    return Layout(
        formats.pop() if formats else "gptq",
        _choice(settings, "bits", 4, 8),
        (1, size),
        is_symmetric=_choice(settings, "sym", True, False),
        has_act_order=_choice(settings, "desc_act", False, True) and size is not None,
    )


def _awq_layout(settings: Mapping[str, Any]) -> Layout:
    _check_keys(settings, GPTQ_KEYS | {"zero_point"})
    _choice(settings, "pack_dtype", "int32")
    for key in _FORMAT_KEYS:
        _choice(settings, key, "gemm")
    if settings.get("backend") == "llm-awq":
        raise Unsupported("its backend is llm-awq")
    return Layout(
        "awq",
        _choice(settings, "bits", 4),
        (1, _group_size(settings.get("group_size", 128))),
        is_symmetric=not _choice(settings, "zero_point", True, False),
    )


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    """Activations and the KV cache are not rounded, whatever the config allows."""
    _check_keys(settings, _COMPRESSED_KEYS)
    _choice(_table(settings.get("sparsity_config") or {}, "sparsity_config"), "format", "dense")
    _choice(settings, "quantization_status", "compressed", "frozen")
    layouts: dict[str, Layout] = {}  # by target
    for name, stated in _table(settings.get("config_groups"), "config_groups").items():
        group = _table(stated, name)
        _check_keys(group, _GROUP_KEYS)
        if group.get("weights"):
            stored_as = group.get("format") or settings.get("format")
            layout = _compressed_layout(_table(group["weights"], "weights"), stored_as)
            layouts |= dict.fromkeys(_targets(group.get("targets")), layout)
    if not layouts:
        raise Unsupported("it quantises no weights")
    if len({*layouts.values()}) == 1:  # targets are the maker's names, which the files' may not be
        return Scheme(layouts.popitem()[1])
    default = layouts.pop("Linear", None)
    # The library's own precedence: a name, then a pattern in alphabetical order, then a class.
    ordered = sorted(layouts, key=lambda target: (target.startswith("re:"), target))
    return Scheme(default, tuple((_target_pattern(each), layouts[each]) for each in ordered))


def _compressed_layout(weights: Mapping[str, Any], stored_as: Any) -> Layout:
    _check_keys(weights, _WEIGHTS_KEYS)
    kind = _choice(weights, "type", "int", "float")
    unpacked: Packing = "int-quantized" if kind == "int" else "float-quantized"
    is_packed = stored_as == "pack-quantized" and kind == "int"
    if not is_packed and stored_as not in (unpacked, "naive-quantized"):
        raise Unsupported(f"its format is {stored_as}")
    is_symmetric = _choice(weights, "symmetric", True, False)
    layout = Layout(
        "pack-quantized" if is_packed else unpacked,
        _choice(weights, "num_bits", *((8, 4) if kind == "int" else (8,))),
        _compressed_block(weights),
        is_symmetric,
    )
    if kind == "float" and not is_symmetric:
        raise Unsupported("its FP8 weights have zero points")
    if kind == "int" and weights.get("block_structure"):
        raise Unsupported("its integers are scaled in blocks")
    if "int" in str(weights.get("scale_dtype")):
        raise Unsupported(f"its scale_dtype is {weights['scale_dtype']}")
    # Under `weight` and its alias `static`, only the calibration took another order.
    order = _choice(weights, "actorder", False, "weight", "static", True, "group", "dynamic")
    if order in (True, "group", "dynamic") and kind == "float":
        raise Unsupported("its FP8 weights have act-order")
    return replace(layout, has_act_order=order in (True, "group", "dynamic"))


def _compressed_block(weights: Mapping[str, Any]) -> tuple[int | None, int | None]:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match _choice(weights, "strategy", implied, "tensor", "channel", "group", "block"):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, _group_size(size)
    return _block(weights.get("block_structure"))


def _targets(targets: Any) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise Unsupported(f"its targets are {targets}")
    for target in targets:
        if "embed" in target or (target[:1].isupper() and target != "Linear"):
            raise Unsupported(f"it quantises {target}, which is no linear layer")
    return targets


def _target_pattern(target: str) -> re.Pattern[str]:
    return _pattern(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise Unsupported(f"its pattern {text} cannot be read: {error}") from error


def _group_size(size: Any) -> int | None:
    if size == -1:
        return None
    if not isinstance(size, int) or size <= 0 or size % _GROUP_STEP:
        raise Unsupported(f"its group_size is {size}, and no multiple of {_GROUP_STEP}")
    return size


def _block(stated: Any) -> tuple[int, int]:
    match stated:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise Unsupported(f"its blocks are {stated}")


def _choice(settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The first of `allowed` is the default."""
    value = settings.get(key, allowed[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise Unsupported(f"its {key} is {value}")
    return allowed[allowed.index(value)]


def _table(value: Any, name: str) -> dict[str, Any]:
    """Without its nulls, which stand for defaults."""
    if not isinstance(value, Mapping):
        raise Unsupported(f"its {name} is not a table of settings")
    return {key: each for key, each in value.items() if each is not None}


def _check_keys(settings: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := [key for key, value in settings.items() if value and key not in known]:
        raise Unsupported(f"it sets {unknown[0]}")
