import pytest

from deployments.files.quantized_config import Layout, Unsupported, read_scheme
from tests.support.quantized_checkpoints import NAMES, config_of

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}


def compressed(stored_as="pack-quantized", targets=("Linear",), **weights):
    weights = {"num_bits": 4, "type": "int", "group_size": 128} | weights
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


def test_only_fp8_is_expanded():
    schemes = {name: read_scheme(config_of(name)["quantization_config"]) for name in NAMES}
    assert [name for name, scheme in schemes.items() if not scheme.stays_quantized] == ["ct-fp8"]


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (
            GPTQ | {"desc_act": True, "damp_percent": 0.01, "model_file_base_name": "model"},
            Layout("gptq", 4, (1, 128), has_act_order=True),
        ),
        (
            GPTQ | {"group_size": -1, "desc_act": True, "is_marlin_format": False, "dataset": "c4"},
            Layout("gptq", 4, (1, None)),
        ),
        (
            GPTQ | {"checkpoint_format": "gptq_v2", "sym": False},
            Layout("gptq_v2", 4, (1, 128), False),
        ),
        (AWQ | {"backend": "autoawq", "do_fuse": False}, Layout("awq", 4, (1, 128), False)),
        (
            compressed(actorder="weight") | {"sparsity_config": {"format": "dense"}},
            Layout("pack-quantized", 4, (1, 128)),
        ),
        (
            compressed("naive-quantized", num_bits=8, type="float", group_size=None),
            Layout("float-quantized", 8, (None, None)),
        ),
    ],
)
def test_settings_as_they_are_published(settings, layout):
    assert read_scheme(settings).layouts == {layout}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "quant_method is none"),
        ([], "not a table"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"bits": [4]}, "bits is"),
        (GPTQ | {"group_size": 16}, "no multiple of 32"),
        (GPTQ | {"group_size": 0}, "no multiple of 32"),
        (GPTQ | {"group_size": "128"}, "no multiple of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "sets is_marlin_format"),
        (GPTQ | {"checkpoint_format": "gptq_v2", "format": "gptq"}, "both"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "sets rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "sets adapter"),
        (GPTQ | {"dynamic": {".*mlp.*": {"bits": 2}}}, "bits is 2"),
        (GPTQ | {"dynamic": {"(": {}}}, "cannot be read"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "sets transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"quantization_status": "calibration"}, "calibration"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "not a table"),
        (compressed() | {"config_groups": {}}, "no weights"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (compressed("float-quantized", type="float"), "num_bits is 4"),
        (compressed(targets=["Linear", "Embedding"]), "Embedding"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed(dynamic=True), "sets dynamic"),
        (compressed(strategy="block", block_structure=[0, 128]), "blocks"),
    ],
)
def test_what_would_not_be_read_exactly_is_unsupported(settings, reason):
    with pytest.raises(Unsupported, match=reason):
        read_scheme(settings)
