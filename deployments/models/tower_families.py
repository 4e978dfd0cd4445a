"""The vision towers that Fleetserve runs, from a model's config and its image processor's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deployments.models.config import ConfigReader
from deployments.models.description import (
    Activation,
    Attention,
    Block,
    Dense,
    Inexact,
    Matrix,
    Mlp,
    Norm,
    Rotary,
    require,
)
from deployments.models.registry import reading_values
from deployments.models.rotary import rope_parameters
from deployments.models.tower import Layer, Merger, Tower

Settings = Mapping[str, Any]
_RGB = 3


def describe_tower(config: Settings, text: Settings, processor: Settings) -> Tower:
    """From config.json, its language model's part, and the processor's file. Raises Inexact."""
    model_type = str(config.get("model_type"))
    if model_type not in _FAMILIES:
        raise Inexact(f"Fleetserve has no description of the vision tower of {model_type}")
    vision_type, describe = _FAMILIES[model_type]
    require(processor.get("do_resize", True), "its image processor does not resize")
    require(not processor.get("do_center_crop"), "its image processor crops")
    with reading_values():
        c = ConfigReader(vision_type, config["vision_config"])
        require(c.size("in_channels", "num_channels", default=_RGB) == _RGB, "it does not take RGB")
        tower = describe(c, ConfigReader(model_type, config), text, processor)
        require(tower.vector_shape[1] == text["hidden_size"], "its tower has another width")
        require(tower.token_id < text["vocab_size"], "its image token is not in its vocabulary")
    c.check_all_read()
    return tower


def _smolvlm(c: ConfigReader, outer: ConfigReader, text: Settings, processor: Settings) -> Tower:
    merge, patch = outer.size("scale_factor"), c.size("patch_size")
    tile = processor.get("max_image_size", {}).get("longest_edge", 364)
    require(not tile // patch % merge, f"its tiles of {tile} pixels are not whole tokens")
    across = math.ceil(processor.get("size", {"longest_edge": 4 * 364})["longest_edge"] / tile)
    inputs = c.size("hidden_size") * merge**2
    projection = c.matrix("connector.modality_projection.proj", text["hidden_size"], inputs)
    return Tower(
        "smolvlm" if outer.model_type == "smolvlm" else "idefics3",
        outer["image_token_id"],
        merge=merge,
        most_patches=(tile // patch) ** 2,
        most_tiles=across**2 + 1 if processor.get("do_image_splitting", True) else 1,
        merger=Merger((Dense(projection),)),
        resampling="buckets",
        **_siglip(c, "vision_model"),
    )


def _gemma3(c: ConfigReader, outer: ConfigReader, text: Settings, processor: Settings) -> Tower:
    width, pixels, at = c.size("hidden_size"), c.size("image_size"), "multi_modal_projector"
    square = {"height": pixels, "width": pixels}
    require(processor.get("size") == square, f"its images are not resized to {pixels} pixels")
    side, tokens = pixels // c.size("patch_size"), outer.size("mm_tokens_per_image")
    merge = side // math.isqrt(tokens)
    require(tokens * merge**2 == side**2, f"its mm_tokens_per_image is {tokens}")
    gain, outputs = c.vector(f"{at}.mm_soft_emb_norm.weight", width), text["hidden_size"]
    matrix = Matrix(f"{at}.mm_input_projection", range(outputs), width, outputs, transposed=True)
    return Tower(
        "gemma3",
        outer["image_token_id"] or outer["image_token_index"],
        merge=merge,
        most_patches=side**2,
        merger=Merger((Dense(matrix),), Norm(width, c["layer_norm_eps"], gain, offset=1), "mean"),
        **_siglip(c, "vision_tower"),
    )


def _siglip(c: ConfigReader, root: str) -> dict[str, Any]:
    width, inner, patch = map(c.size, ("hidden_size", "intermediate_size", "patch_size"))
    c.skip("vision_use_head")  # which pools a whole image, and is not read
    epsilon, layers = c["layer_norm_eps"], []
    for i in c.indexes("num_hidden_layers"):
        at = f"{root}.encoder.layers.{i}"
        names = (f"{at}.self_attn.{x}_proj" for x in ("q", "k", "v", "out"))
        mixer = _attention(c, *(c.matrix(name, width, width, True) for name in names))
        up = c.matrix(f"{at}.mlp.fc1", inner, width, True)
        mlp = Mlp(up, None, c.matrix(f"{at}.mlp.fc2", width, inner, True), _activation(c))
        first, second = (_layer_norm(c, f"{at}.layer_norm{n}", width, epsilon) for n in "12")
        layers.append(Layer(Block(mixer, first), Block(mlp, second)))
    at, side = f"{root}.embeddings", c.size("image_size") // patch
    return {
        "patch_pixels": patch,
        "patches": c.vector(f"{at}.patch_embedding.weight", width, _RGB, patch, patch),
        "patch_bias": c.vector(f"{at}.patch_embedding.bias", width),
        "positions": c.vector(f"{at}.position_embedding.weight", side**2, width),
        "layers": tuple(layers),
        "norm_out": _layer_norm(c, f"{root}.post_layernorm", width, epsilon),
    }


def _qwen2_5(c: ConfigReader, outer: ConfigReader, text: Settings, processor: Settings) -> Tower:
    c.skip("tokens_per_second")
    width, layers = c.size("hidden_size"), []
    for i in c.indexes("depth"):
        at = f"visual.blocks.{i}"
        first, second = (_rms_norm(c, f"{at}.norm{n}", width, 1e-6) for n in "12")
        blocks = Block(_qwen_attention(c, at), first), Block(_gated(c, f"{at}.mlp", True), second)
        layers.append(Layer(*blocks, in_windows=i not in c["fullatt_block_indexes"]))
    norm = _rms_norm(c, "visual.merger.ln_q", width, 1e-6)
    return Tower(
        layers=tuple(layers),
        merger=_qwen_merger(c, "visual.merger.mlp.0", "visual.merger.mlp.2", norm),
        window=c.size("window_size") // c.size("spatial_merge_size") // c.size("patch_size"),
        **_qwen(c, outer, processor),
    )


def _qwen3(c: ConfigReader, outer: ConfigReader, text: Settings, processor: Settings) -> Tower:
    width, inner, layers = c.size("hidden_size"), c.size("intermediate_size"), []
    tapped = list(c["deepstack_visual_indexes"]) if "vl" in outer.model_type else []

    def merger(at: str, norm_size: int) -> Merger:
        norm = _layer_norm(c, f"{at}.norm", norm_size, 1e-6)
        return _qwen_merger(c, f"{at}.linear_fc1", f"{at}.linear_fc2", norm)

    for i in c.indexes("depth"):
        at, deepstack = f"visual.blocks.{i}", None
        up = c.matrix(f"{at}.mlp.linear_fc1", inner, width, True)
        mlp = Mlp(up, None, c.matrix(f"{at}.mlp.linear_fc2", width, inner, True), _activation(c))
        first, second = (_layer_norm(c, f"{at}.norm{n}", width, 1e-6) for n in "12")
        if i in tapped:
            square = width * c.size("spatial_merge_size") ** 2
            deepstack = merger(f"visual.deepstack_merger_list.{tapped.index(i)}", square)
        blocks = Block(_qwen_attention(c, at), first), Block(mlp, second)
        layers.append(Layer(*blocks, deepstack=deepstack))
    return Tower(
        layers=tuple(layers),
        merger=merger("visual.merger", width),
        patch_bias=c.vector("visual.patch_embed.proj.bias", width),
        positions=c.vector("visual.pos_embed.weight", c.size("num_position_embeddings"), width),
        **_qwen(c, outer, processor),
    )


def _qwen(c: ConfigReader, outer: ConfigReader, processor: Settings) -> dict[str, Any]:
    width, patch, merge = map(c.size, ("hidden_size", "patch_size", "spatial_merge_size"))
    stated = processor.get("patch_size", 14), processor.get("merge_size", 2)
    require(stated == (patch, merge), "its image processor cuts other patches than its tower takes")
    pixels = processor.get("max_pixels") or (processor.get("size") or {}).get("longest_edge")
    shape = width, _RGB, c.size("temporal_patch_size"), patch, patch
    frequencies = _frequencies(c, width // _heads(c) // 2)
    return {
        "processor": "qwen2_vl",
        "token_id": outer["image_token_id"],
        "patch_pixels": patch,
        "merge": merge,
        "most_patches": (pixels or 28 * 28 * 1280) // patch**2,
        "patches": c.vector("visual.patch_embed.proj.weight", *shape),
        "rotary": _by_row_and_column(frequencies, frequencies),
    }


def _qwen_attention(c: ConfigReader, at: str) -> Attention:
    width = c.size("hidden_size")
    merged = c.matrix(f"{at}.attn.qkv", 3 * width, width, True)
    return _attention(
        c, *merged.split(*[width] * 3), c.matrix(f"{at}.attn.proj", width, width, True)
    )


def _qwen_merger(c: ConfigReader, first: str, second: str, norm: Norm) -> Merger:
    square = c.size("hidden_size") * c.size("spatial_merge_size") ** 2
    last = c.matrix(second, c.size("out_hidden_size"), square, True)
    return Merger((Dense(c.matrix(first, square, square, True), "gelu"), Dense(last)), norm)


def _mistral3(c: ConfigReader, outer: ConfigReader, text: Settings, processor: Settings) -> Tower:
    require(c["model_type"] in (None, "pixtral"), f"its tower is a {c['model_type']}")
    require(outer["vision_feature_layer"] == -1, "it reads an earlier layer of its tower")
    c.skip("image_size")
    width, patch, layers = c.size("hidden_size"), c.size("patch_size"), []
    for i in c.indexes("num_hidden_layers"):
        at = f"vision_tower.transformer.layers.{i}"
        mixer = _attention(c, *(c.matrix(f"{at}.attention.{x}_proj", width, width) for x in "qkvo"))
        first, second = (_rms_norm(c, f"{at}.{x}_norm", width, 1e-5) for x in ("attention", "ffn"))
        layers.append(Layer(Block(mixer, first), Block(_gated(c, f"{at}.feed_forward"), second)))
    at, merge, outputs = (
        "multi_modal_projector",
        outer.size("spatial_merge_size"),
        text["hidden_size"],
    )
    bias, activation = outer["multimodal_projector_bias"], outer.activation("projector_hidden_act")
    dense = (
        Dense(c.matrix(f"{at}.patch_merger.merging_layer", width, width * merge**2)),
        Dense(c.matrix(f"{at}.linear_1", outputs, width, bias), activation),
        Dense(c.matrix(f"{at}.linear_2", outputs, outputs, bias)),
    )
    pixels = processor.get("size", {"longest_edge": 1024})["longest_edge"]
    frequencies = _frequencies(c, width // _heads(c))
    return Tower(
        "pixtral",
        outer["image_token_id"] or outer["image_token_index"],
        patch,
        merge,
        most_patches=(math.ceil(pixels / patch / merge) * merge) ** 2,
        patches=c.vector("vision_tower.patch_conv.weight", width, _RGB, patch, patch),
        layers=tuple(layers),
        merger=Merger(dense, _rms_norm(c, f"{at}.norm", width, text["rms_norm_eps"]), "by_channel"),
        rotary=_by_row_and_column(frequencies[::2], frequencies[1::2]),
        norm_in=_rms_norm(c, "vision_tower.ln_pre", width, 1e-5),
    )


def _heads(c: ConfigReader) -> int:
    is_qwen = c.model_type.startswith("qwen")
    return c.size("num_attention_heads", "num_heads") if is_qwen else c.size("num_attention_heads")


def _activation(c: ConfigReader) -> Activation:
    return c.activation("hidden_act")


def _attention(c: ConfigReader, *matrices: Matrix) -> Attention:
    (query, key, value, output), heads = matrices, _heads(c)
    require(not query.outputs % heads, f"{heads} heads do not divide its tower's width")
    size = query.outputs // heads
    return Attention(query, key, value, output, heads, heads, size, size**-0.5, cache=0)


def _gated(c: ConfigReader, at: str, bias: bool = False) -> Mlp:
    width, inner = c.size("hidden_size"), c.size("intermediate_size")
    gate, up = (c.matrix(f"{at}.{x}_proj", inner, width, bias) for x in ("gate", "up"))
    return Mlp(gate, up, c.matrix(f"{at}.down_proj", width, inner, bias), _activation(c))


def _layer_norm(c: ConfigReader, name: str, size: int, epsilon: float) -> Norm:
    weight, bias = (c.vector(f"{name}.{each}", size) for each in ("weight", "bias"))
    return Norm(size, epsilon, weight, bias, centred=True)


def _rms_norm(c: ConfigReader, name: str, size: int, epsilon: float) -> Norm:
    return Norm(size, epsilon, c.vector(f"{name}.weight", size))


def _frequencies(c: ConfigReader, size: int) -> list[float]:
    parameters = rope_parameters(c)
    kind = parameters.get("rope_type", "axial")
    require(kind in ("axial", "default"), f"its tower's RoPE is of the type {kind}")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return list(map(float, 1 / np.float32(parameters["rope_theta"]) ** exponents))


def _by_row_and_column(of_rows: list[float], of_columns: list[float]) -> Rotary:
    return Rotary((*of_rows, *of_columns), axes=(1,) * len(of_rows) + (2,) * len(of_columns))


_FAMILIES: dict[str, tuple[str, Callable[..., Tower]]] = {  # with the type of their `vision_config`
    "idefics3": ("idefics3_vision", _smolvlm),
    "smolvlm": ("smolvlm_vision", _smolvlm),
    "gemma3": ("siglip_vision_model", _gemma3),
    "qwen2_5_vl": ("qwen2_5_vl_vision", _qwen2_5),
    "qwen3_vl": ("qwen3_vl_vision", _qwen3),
    "qwen3_vl_moe": ("qwen3_vl_moe_vision", _qwen3),
    "qwen3_5": ("qwen3_5_vision", _qwen3),
    "qwen3_5_moe": ("qwen3_5_moe_vision", _qwen3),
    "mistral3": ("pixtral", _mistral3),
}
