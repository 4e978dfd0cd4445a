"""Qwen3.5: gated delta nets, with gated attention in every fourth layer. Dense, or with experts."""

from collections.abc import Iterator
from dataclasses import replace

from deployments.models.config import ConfigReader
from deployments.models.decoder import (
    FULL,
    attention,
    decoder,
    expert_mlps,
    head_size,
    layer,
    mlp,
    offset_norm,
    rms_norm,
)
from deployments.models.description import (
    Block,
    Convolution,
    DeltaNet,
    Description,
    Experts,
    Matrix,
    Mlp,
    Parallel,
    require,
)
from deployments.models.family import Config, Family, GgufForm, Metadata
from deployments.models.gguf_keys import by_layer
from deployments.models.rotary import rope_parameters, rotary, with_grid_axes

LINEAR = "linear_attention"


def describe(c: ConfigReader) -> Description:
    require(c.activation("hidden_act") == "silu", "its convolutions do not end in SiLU")
    return decoder(c, _blocks(c), offset_norm(c, "norm"))


def _blocks(c: ConfigReader) -> Iterator[Block]:
    size, period = head_size(c), c.size("full_attention_interval", default=4)
    parameters = rope_parameters(c, partial_rotary_factor=0.25)
    rope = with_grid_axes(rotary(c, parameters, size, partial=True), parameters, (11, 11, 10), True)
    usual = [LINEAR if (i + 1) % period else FULL for i in c.indexes("num_hidden_layers")]
    for i, kind in enumerate(c.layer_types(usual, LINEAR)):
        query, key = (offset_norm(c, f"layers.{i}.self_attn.{x}_norm", size) for x in "qk")
        bias = c["attention_bias"]
        full = attention(c, i, rope, bias, query_norm=query, key_norm=key, gated=True)
        mixer = _delta_net(c, i) if kind == LINEAR else full
        yield from layer(c, i, mixer, _feed_forward(c, i), offset_norm)


def _delta_net(c: ConfigReader, index: int) -> DeltaNet:
    at, width = f"layers.{index}.linear_attn", c.size("hidden_size")
    key_heads, heads = c.size("linear_num_key_heads"), c.size("linear_num_value_heads")
    key_size, size = c.size("linear_key_head_dim"), c.size("linear_value_head_dim")
    channels, taps = 2 * key_heads * key_size + heads * size, c.size("linear_conv_kernel_dim")

    def projections(**outputs: int) -> list[Matrix]:
        merged = f"{at}.in_proj_{'_'.join(outputs)}"
        if c.has(f"{merged}.weight"):  # as in newer GGUF files
            return c.matrix(merged, sum(outputs.values()), width).split(*outputs.values())
        return [c.matrix(f"{at}.in_proj_{name}", rows, width) for name, rows in outputs.items()]

    qkv, gate = projections(qkv=channels, z=heads * size)
    beta, decay = projections(b=heads, a=heads)
    return DeltaNet(
        qkv=qkv,
        gate=gate,
        beta=beta,
        decay=decay,
        convolution=Convolution(c.vector(f"{at}.conv1d.weight", channels, taps)),
        decay_bias=c.vector(f"{at}.dt_bias", heads),
        decay_rate=c.vector(f"{at}.A_log", heads),
        norm=rms_norm(c, f"{at}.norm", size),
        output=c.matrix(f"{at}.out_proj", width, heads * size),
        key_heads=key_heads,
        value_heads=heads,
        key_size=key_size,
        value_size=size,
        state=index,
        tiled=c.is_gguf,
    )


def _feed_forward(c: ConfigReader, index: int) -> Mlp | Parallel:
    at, width = f"layers.{index}.mlp", c.size("hidden_size")
    if c.model_type == "qwen3_5_text":
        return mlp(c, at, "silu")
    experts = c.indexes("num_experts")
    mlps = expert_mlps(c, f"{at}.experts", experts, c.size("moe_intermediate_size"), "silu")
    router = c.matrix(f"{at}.gate", len(experts), width)
    shared = mlp(c, f"{at}.shared_expert", "silu", c.size("shared_expert_intermediate_size"))
    shared = replace(shared, output_gate=c.matrix(f"{at}.shared_expert_gate", 1, width))
    return Parallel((Block(Experts(router, mlps, c.size("num_experts_per_tok"))), Block(shared)))


def _read_gguf(keys: Metadata, config: Config) -> None:
    require(not any(keys.pop("rope.dimension_sections")[3:]), "its M-RoPE has a fourth axis")
    if (linear := keys.pop("attention.recurrent_layers", None)) is not None:
        config["layer_types"] = [LINEAR if each else FULL for each in by_layer(linear, config)]
    heads = keys.pop("ssm.time_step_rank")
    config |= {
        "full_attention_interval": keys.pop("full_attention_interval", None),
        "linear_conv_kernel_dim": keys.pop("ssm.conv_kernel"),
        "linear_num_key_heads": keys.pop("ssm.group_count"),
        "linear_key_head_dim": keys.pop("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.pop("ssm.inner_size") // heads,
    }


_GGUF_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_DENSE, _MOE = (GgufForm(name, _GGUF_NAMES, _read_gguf) for name in ("qwen35", "qwen35moe"))
QWEN3_5 = Family(("qwen3_5_text",), describe, wrappers=("qwen3_5",), gguf=_DENSE)
QWEN3_5_MOE = Family(("qwen3_5_moe_text",), describe, wrappers=("qwen3_5_moe",), gguf=_MOE)
