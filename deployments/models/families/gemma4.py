"""Gemma 4: wider heads in the full layers, KV that the last layers share, and per-layer inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.models.config import ConfigReader
from deployments.models.decoder import (
    FULL,
    SLIDING,
    attention,
    decoder,
    expert_mlps,
    mlp,
    rms_norm,
)
from deployments.models.description import (
    Attention,
    Block,
    Description,
    Experts,
    Mlp,
    Norm,
    Parallel,
    PerLayerInputs,
    require,
)
from deployments.models.families.gemma import GGUF_NORMS, read_ropes_and_softcap
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.gguf_keys import by_layer, expect, head_length, read_windows
from deployments.models.rotary import rotary

_ROPE: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def describe(c: ConfigReader) -> Description:
    require(c["use_bidirectional_attention"] != "all", "its text attends both ways")
    c.skip("vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size")
    c.skip("sliding_window", "use_double_wide_mlp")
    layers, width = c.indexes("num_hidden_layers"), c.size("hidden_size")
    usual = [SLIDING if (i + 1) % 6 else FULL for i in layers]
    kinds = [*c.layer_types(usual, SLIDING)[:-1], FULL]
    inputs = None
    if size := c["hidden_size_per_layer_input"]:
        inputs = PerLayerInputs(
            c.matrix("embed_tokens_per_layer", c["vocab_size_per_layer_input"], len(layers) * size),
            c.matrix("per_layer_model_projection", len(layers) * size, width),
            rms_norm(c, "per_layer_projection_norm", size),
        )
    options: dict[str, Any] = {
        "per_layer_inputs": inputs,
        "logit_softcap": c["final_logit_softcapping"],
    }
    shared = layers[len(layers) - c["num_kv_shared_layers"] :]
    options["unused"] = tuple(f"layers.{i}.self_attn.{x}_" for i in shared for x in "kv")
    return decoder(c, _blocks(c, kinds), rms_norm(c, "norm"), width**0.5, **options)


def _blocks(c: ConfigReader, kinds: Sequence[str]) -> Iterator[Block]:
    storing = kinds[: len(kinds) - c["num_kv_shared_layers"]]
    sources = {kind: i for i, kind in enumerate(storing)}
    for i, kind in enumerate(kinds):
        at, mixer = f"layers.{i}", _attention(c, i, kind)
        inner = c.size("intermediate_size")
        if i >= len(storing):
            source = _attention(c, sources[kind], kind)
            require(
                (source.kv_heads, source.size) == (mixer.kv_heads, mixer.size), "its KV differs"
            )
            unused: dict[str, Any] = dict.fromkeys(("key", "value", "key_norm", "value_norm"))
            mixer = replace(mixer, cache=source.cache, **unused)
            inner *= 2 if c["use_double_wide_mlp"] else 1
        first, second = (rms_norm(c, f"{at}.{x}_layernorm") for x in ("input", "post_attention"))
        blocks = [Block(mixer, first, second), _feed_forward(c, at, inner)]
        if size := c["hidden_size_per_layer_input"]:
            gate = c.matrix(f"{at}.per_layer_input_gate", size, first.size)
            down = c.matrix(f"{at}.per_layer_projection", first.size, size)
            body = Mlp(gate, None, down, c.activation("hidden_activation"), per_layer_input=i)
            blocks.append(Block(body, norm_out=rms_norm(c, f"{at}.post_per_layer_input_norm")))
        yield from blocks[:-1]
        yield replace(blocks[-1], scale=c.vector(f"{at}.layer_scalar", 1))


def _attention(c: ConfigReader, index: int, kind: str) -> Attention:
    own, at = _layer_config(c, index, kind), f"layers.{index}.self_attn"
    size = own.get("head_dim", c.size("head_dim"))
    kv_heads = own.get("num_key_value_heads", c.size("num_key_value_heads"))
    parameters = (c["rope_parameters"] or _ROPE)[kind]
    rope = rotary(c, parameters, size, partial=parameters.get("rope_type") == "proportional")
    rope = rope if kind == FULL else replace(rope, divisors=None)
    keys_are_values = c["attention_k_eq_v"] and kind == FULL
    if c.is_gguf:
        keys_are_values = not c.has(f"{at}.v_proj.weight")
    mixer = attention(c, index, rope, c["attention_bias"], size, kv_heads, scale=1)
    return replace(
        mixer,
        value=None if keys_are_values else mixer.value,
        query_norm=rms_norm(c, f"{at}.q_norm", size),
        key_norm=rms_norm(c, f"{at}.k_norm", size),
        value_norm=Norm(size, c["rms_norm_eps"]),
        window=c.size("sliding_window") if kind == SLIDING else None,
    )


def _layer_config(c: ConfigReader, index: int, kind: str) -> Mapping[str, Any]:
    own = {}
    if "per_layer_config" in c:
        own = {int(i): each for i, each in (c["per_layer_config"] or {}).items()}.get(index, {})
        require(own.keys() <= {"head_dim", "num_key_value_heads"}, "its layers differ in more")
    elif kind == FULL:
        own = {"head_dim": c.size("global_head_dim", default=512)}
        if c["attention_k_eq_v"] and c["num_global_key_value_heads"]:
            own["num_key_value_heads"] = c.size("num_global_key_value_heads")
    return own


def _feed_forward(c: ConfigReader, at: str, inner: int) -> Block:
    def norm(side: str, suffix: str = "") -> Norm:
        return rms_norm(c, f"{at}.{side}_feedforward_layernorm{suffix}")

    activation, width = c.activation("hidden_activation"), c.size("hidden_size")
    dense = Block(mlp(c, f"{at}.mlp", activation, inner), norm("pre"), norm("post"))
    if not c["enable_moe_block"]:
        return dense
    count, gain = c.indexes("num_experts"), c.vector(f"{at}.router.scale", width)
    experts = Experts(
        c.matrix(f"{at}.router.proj", len(count), width),
        expert_mlps(c, f"{at}.experts", count, c.size("moe_intermediate_size"), activation),
        c.size("top_k_experts"),
        router_norm=Norm(width, c["rms_norm_eps"], gain, scale=width**-0.5),
        gains=c.vector(f"{at}.router.per_expert_scale", len(count)),
    )
    sparse = Block(experts, norm("pre", "_2"), norm("post", "_2"))
    both = Parallel((replace(dense, norm_out=norm("post", "_1")), sparse))
    return Block(both, norm_out=norm("post"))


def _read_gguf(keys: Metadata, config: Config) -> None:
    read_windows(keys, config, period=6)
    read_ropes_and_softcap(keys, config)
    kinds, shared = config["layer_types"], keys.pop("attention.shared_kv_layers", 0)
    require(kinds[-1] == FULL, "its last layer has a window")
    require(0 <= shared < len(kinds), f"its attention.shared_kv_layers is {shared}")
    sizes = {FULL: config["head_dim"], SLIDING: head_length(keys, config["head_dim"], "_swa")}
    expect(keys, "rope.dimension_count_swa", sizes[SLIDING])
    kv_heads = by_layer(config["num_key_value_heads"], config)
    inner = by_layer(config["intermediate_size"], config)
    config |= {
        "per_layer_config": {
            i: {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[i]}
            for i, kind in enumerate(kinds)
        },
        "num_key_value_heads": kv_heads[0],
        "num_kv_shared_layers": shared,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.pop("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
    }


_GGUF_NAMES = GGUF_NORMS | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{i}": f"post_feedforward_layernorm_{i}" for i in (1, 2)},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{x}_exps": f"experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
}
_GGUF = GgufForm("gemma4", _GGUF_NAMES, _read_gguf)
GEMMA4 = Family(("gemma4_text",), describe, wrappers=("gemma4",), gguf=_GGUF)
