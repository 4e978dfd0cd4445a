"""What cannot run unmerged is refused alone, by its cause."""

from pathlib import Path

import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file

from deployments.adapters import listing
from deployments.adapters.base import AdapterBase, _model_words
from deployments.adapters.listing import Listing
from deployments.errors import LoadError
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import PlanError, standalone_share
from tests.support.adapters import copy_over, cut_short, edit_config, save_lora
from tests.support.gguf_files import converted, save_model
from tests.support.models import MINILM, SMOL, tiny_model
from tests.support.planning import spec

MERGE = "model of its own"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def reader(source):
    own = spec(source)
    return AdapterBase(own, read_shape(own).description)


def edit_tensors(folder, change):
    tensors = load_file(file := folder / "adapter_model.safetensors")
    change(tensors)
    save_file(tensors, file)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [3]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [(0, 2), (1, 2)]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_variants_that_need_a_merge(base, tmp_path, settings):
    save_lora(base, tmp_path, **settings)
    with pytest.raises(LoadError, match=f"sets {next(iter(settings))} .*{MERGE}"):
        reader(base.name_or_path).read(tmp_path)


def test_another_method(base, tmp_path):
    get_peft_model(tiny_model("llama"), IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=MERGE):
        reader(base.name_or_path).read(tmp_path)


DAMAGE = {
    "cut short": cut_short,
    "has no adapter_model": lambda f: (f / "adapter_model.safetensors").unlink(),
    "is damaged": lambda f: (f / "adapter_model.safetensors").write_text("version https://git-lfs"),
    "is not JSON": lambda f: (f / "adapter_config.json").write_text('{"r": '),
    "r in adapter_config.json": lambda f: edit_config(f, r=0),
    "rank_pattern in": lambda f: edit_config(f, rank_pattern={"(": 1}),
    "the rank 8, and its weights have 4": lambda f: edit_config(f, r=8),
    "does not name": lambda f: edit_config(f, target_modules=["q_proj"]),
    "sets use_next_thing": lambda f: edit_config(f, use_next_thing=True),
    "has no lora_B": lambda f: edit_tensors(f, lambda t: t.pop(f"{Q}.lora_B.weight")),
    "lack model.layers.0.self_attn.q_proj": lambda f: edit_tensors(
        f, lambda t: [t.pop(f"{Q}.lora_{side}.weight") for side in "AB"]
    ),
    "q_proj.bias, which cannot run": lambda f: edit_tensors(
        f, lambda t: t.update({f"{Q}.bias": torch.ones(64)})
    ),
    "not floats": lambda f: edit_tensors(
        f, lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)})
    ),
}


def test_damaged_ones_are_refused_alone(base, tmp_path):
    save_lora(base, tmp_path / "good")
    for index, damage in enumerate(DAMAGE.values()):
        copy_over(tmp_path / "good", tmp_path / str(index))
        damage(tmp_path / str(index))
    for name in ("two words", ".being-copied"):
        copy_over(tmp_path / "good", tmp_path / name)
    found = Listing(spec(base.name_or_path)).scan(str(tmp_path))
    assert [name for name, each in found.items() if each.is_served] == ["good"]
    assert ".being-copied" not in found and "only letters" in found["two words"].fault
    for index, cause in enumerate(DAMAGE):
        assert cause in found[str(index)].fault and str(tmp_path) not in found[str(index)].fault


def test_files_as_editors_save_them(base, tmp_path):
    save_lora(base, tmp_path)
    text = (file := tmp_path / "adapter_config.json").read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(text.encode(encoding))
        assert len(reader(base.name_or_path).read(tmp_path).layout.updates) == 14


def test_one_for_another_base(base, tmp_path):
    ours = reader(base.name_or_path)
    save_lora(tiny_model("llama", hidden_size=32), tmp_path / "narrow")
    with pytest.raises(LoadError, match=r"for another base model: its model.layers.0"):
        ours.read(tmp_path / "narrow")
    save_lora(tiny_model("llama", num_hidden_layers=3), tmp_path / "deep")
    with pytest.raises(LoadError, match=r"adapts model.layers.2"):
        ours.read(tmp_path / "deep")
    save_lora(base, folder := tmp_path / "adapter")
    save_model(tmp_path / "sibling", initializer_range=0.2)
    edit_config(folder, base_model_name_or_path=str(tmp_path / "sibling"))
    with pytest.raises(LoadError, match=r"for another base model, sibling"):
        ours.read(folder)
    save_model(tmp_path / "narrowed", dtype=torch.bfloat16)
    for same in (tmp_path / "narrowed", "/where/it/was/trained", "org/some-model"):
        edit_config(folder, base_model_name_or_path=str(same))
        assert ours.read(folder).layout.updates


def test_hub_ids_tell_bases_apart_but_not_formats():
    smol = reader(SMOL)
    assert smol._is_same_model("unsloth/SmolLM2-135M-Instruct-unsloth-bnb-4bit")
    assert not smol._is_same_model("someone/SmolLM2-135M")
    assert not smol._is_same_model("/cache/models--someone--SmolLM2-135M/snapshots/abc")
    for name in ("bartowski/google_gemma-3-1b-it-GGUF", "RedHatAI/gemma-3-1b-it-quantized.w4a16"):
        assert _model_words(name) == _model_words("google/gemma-3-1b-it")


def test_an_embedding_that_peft_saved_whole(base, tmp_path):
    save_lora(
        base, tmp_path, save_embedding_layers=True, target_modules=["embed_tokens", "lm_head"]
    )
    assert len(reader(base.name_or_path).read(tmp_path).layout.saved_whole) == 2
    key = "base_model.model.lm_head.base_layer.weight"
    edit_tensors(tmp_path, lambda tensors: tensors[key][-1].add_(0.1))
    with pytest.raises(LoadError, match=f"whole lm_head .*{MERGE}"):
        reader(base.name_or_path).read(tmp_path)


def test_a_folder_that_is_replaced_stays_listed(base, tmp_path, monkeypatch):
    save_lora(base, tmp_path / "loras" / "a")
    found = Listing(spec(base.name_or_path))

    def scan():
        return found.scan(str(tmp_path / "loras"))

    assert scan()["a"].is_served
    cut_short(tmp_path / "loras" / "a")
    assert scan()["a"].is_served and "cut short" in scan()["a"].fault
    (tmp_path / "loras" / "a").rename(tmp_path / "away")
    assert scan()["a"].is_served
    monkeypatch.setattr(listing, "GONE_AFTER_S", 0)
    assert scan() == {}
    assert "cannot be read" in found.scan(str(tmp_path / "missing"))["*"].fault
    assert "is one adapter" in found.scan(str(tmp_path / "away"))["*"].fault


def test_the_plan_books_the_pool_or_says_what_would_run_them(base, tmp_path):
    folder = base.name_or_path
    without, booked = (standalone_share(spec(folder, adapters=a)) for a in (None, {}))
    assert booked.memory_bytes - without.memory_bytes == 64 << 20
    file = converted(Path(folder))
    assert standalone_share(spec(file, adapters={})).backend == "native"
    with pytest.raises(PlanError, match=f"llama_cpp cannot run `adapters`.*Use native.*{MERGE}"):
        standalone_share(spec(file, adapters={}, backend="llama_cpp"))
    file.unlink()
    with pytest.raises(PlanError, match=r"onnx cannot run `adapters`.*Use transformers or vllm"):
        standalone_share(spec(folder, adapters={}, backend="onnx"))
    tiny_model("olmo").save_pretrained(tmp_path)
    with pytest.raises(PlanError, match=r"no description of olmo. Use vllm"):
        standalone_share(spec(tmp_path, adapters={}))
    with pytest.raises(PlanError, match=r"is for models that generate text"):
        standalone_share(spec(MINILM, "reranker", adapters={}))
