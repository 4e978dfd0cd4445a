"""Sources resolve to the right files: on disk, on a mock hub, and from its cache offline."""

import json

import pytest

from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.tokenization.hf import HfTokenizer
from tests.support.planning import spec
from tests.support.tiny_tokenizers import save_byte_level

COMMIT = "a" * 40
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUF_REPO = dict.fromkeys(
    [*SPLIT, "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"], ""
)
MODEL = dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors"], "{}")
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "3_Normalize", "type": "sentence_transformers.models.Normalize"},
]
EMBEDDER = MODEL | {
    "modules.json": json.dumps(MODULES),
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "",
    "3_Normalize/config.json": "{}",
    "sentence_xlm-roberta_config.json": "{}",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def adapter_for(base, **settings):
    config = json.dumps({"base_model_name_or_path": str(base), **settings})
    return {"adapter_config.json": config, "adapter_model.safetensors": ""}


def store(hub, repo_id, files, commit=COMMIT):
    """Into the cache as transformers leaves it: with no listing of the repository."""
    repo = write(hub.cache / f"models--{repo_id.replace('/', '--')}", {"refs/main": commit})
    return write(repo / "snapshots" / commit, files)


def weights_of(source):
    return source.weight_files(source.list_files())


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("org/repo:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("hf.co/org/repo:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("https://huggingface.co/org/repo:Q4_K", ["m-Q4_K.gguf"]),
        ("org/repo:F16", ["m.f16.gguf"]),
        ("org/repo:m-BF16.gguf", ["m-BF16.gguf"]),
        ("org/repo:Q8_0", SPLIT),
        ("org/repo/Q8_0", SPLIT),
        (f"org/repo/{SPLIT[1]}", SPLIT),
    ],
)
def test_a_gguf_type_is_fetched_alone_and_then_works_offline(hub, written, expected):
    hub.push("org/repo", GGUF_REPO)
    folder = Source.of(spec(written)).fetch()
    assert files_in(folder) == expected
    offline = Source.of(spec(written, local_files_only=True))
    assert (offline.fetch(), weights_of(offline)) == (folder, expected)


@pytest.mark.parametrize(
    ("written", "message"),
    [("org/repo:Q2_K", "no GGUF file of type Q2_K.*m-Q4_K_M.gguf"), ("org/repo", "several models")],
)
def test_an_unclear_choice_lists_the_models(hub, written, message):
    hub.push("org/repo", GGUF_REPO)
    with pytest.raises(LoadError, match=message) as error:
        Source.of(spec(written)).fetch()
    assert "mmproj" not in str(error.value)


def test_one_gguf_beside_a_projector(hub):
    hub.push("org/repo", {"m.gguf": "", "mmproj-m-f16.gguf": "", "README.md": ""})
    assert files_in(Source.of(spec("org/repo")).fetch()) == ["m.gguf"]
    assert weights_of(Source.of(spec("org/repo", local_files_only=True))) == ["m.gguf"]


def test_a_folder_of_parts(tmp_path):
    write(tmp_path, GGUF_REPO)
    parts = Source.of(spec(tmp_path / "Q8_0"))
    assert [f"Q8_0/{name}" for name in weights_of(parts)] == SPLIT
    assert weights_of(Source.of(spec(f"{tmp_path}:Q8_0"))) == SPLIT
    (tmp_path / SPLIT[1]).unlink()
    with pytest.raises(LoadError, match="has no m-Q8_0-00002-of-00002"):
        weights_of(parts)


@pytest.mark.parametrize("stem", ["model", "model.safetensors"])
def test_shards_count_as_cached_once_all_are_there(hub, stem):
    shards = [f"{stem}-0000{part}-of-00002.safetensors" for part in (1, 2)]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))})
    files = {"config.json": "", "tokenizer.json": "", "model.safetensors.index.json": index}
    store(hub, "org/repo", files | {shards[0]: ""})
    source = Source.of(spec("org/repo", local_files_only=True))
    assert source.on_disk() is None
    assert store(hub, "org/repo", {shards[1]: ""}) == source.fetch()


@pytest.mark.parametrize("earlier", [MODEL, MODEL | {"modules.json": EMBEDDER["modules.json"]}])
def test_an_earlier_snapshot_gains_its_sentence_transformers_files(hub, earlier):
    hub.push("org/repo", EMBEDDER | {"2_Dense/pytorch_model.bin": "", "onnx/model.onnx": ""})
    store(hub, "org/repo", earlier)
    assert Source.of(spec("org/repo", "reranker")).on_disk()
    offline = Source.of(spec("org/repo", "embedding", local_files_only=True))
    with pytest.raises(LoadError, match="not in the cache"):
        offline.fetch()
    assert files_in(Source.of(spec("org/repo", "embedding")).fetch()) == sorted(EMBEDDER)
    assert offline.on_disk()


SHARDS = {"a": "model-00001-of-00001.safetensors", "b": "mtp.safetensors"}
SHARDED = {"config.json": "{}", "tokenizer.json": "{}"} | dict.fromkeys(SHARDS.values(), "")
SHARDED["model.safetensors.index.json"] = json.dumps({"weight_map": SHARDS})
LORA = adapter_for("org/base") | {n: t for n, t in EMBEDDER.items() if n not in MODEL}


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (MODEL, "additional_chat_templates/tool_use.jinja"),
        (MODEL, "quantize_config.json"),
        (MODEL, "bpe.codes"),
        (SHARDED, "mtp.safetensors"),
        (EMBEDDER, "3_Normalize/config.json"),
        (EMBEDDER, "sentence_xlm-roberta_config.json"),
        (LORA, "2_Dense/model.safetensors"),
        ({"config.json": "{}", "tokenizer.json": "{}", "m.onnx": ""}, "m.onnx.data"),
    ],
)
def test_a_file_that_changes_results_is_fetched_and_missed(hub, files, name):
    files = {name: "{}"} | files
    hub.push("org/base", MODEL)
    hub.push("org/repo", files | {"README.md": "", "checkpoint-9/config.json": "{}"})
    source = Source.of(spec("org/repo", "reranker"))
    source.fetch()
    snapshot = source.on_disk()
    assert files_in(snapshot) == sorted(files)
    assert sorted(Source(snapshot).local_files()) == sorted(files)
    (snapshot / name).unlink()
    assert source.on_disk() is None
    source.fetch()
    assert (snapshot / name).is_file()


def test_a_hub_model_has_its_further_templates(hub, tmp_path):
    (tmp_path / "model").mkdir()
    save_byte_level(tmp_path / "model")
    template = {"additional_chat_templates/tool_use.jinja": "tools", "chat_template.jinja": "plain"}
    weights = {"config.json": '{"model_type": "llama"}', "model.safetensors": ""}
    hub.push_folder("org/repo", write(tmp_path / "model", template | weights))
    folder = Source.of(spec("org/repo")).fetch()
    assert HfTokenizer.load(folder).chat_template == {"default": "plain", "tool_use": "tools"}


def test_an_adapter_brings_its_base_and_its_own_tokenizer(hub):
    hub.push("org/base", MODEL | {"chat_template.jinja": "", "generation_config.json": "{}"})
    store(hub, "org/lora", adapter_for("org/base") | {"tokenizer.json": "own"})
    source = Source.of(spec("org/lora"))
    assert source.on_disk() is None
    folder = source.fetch()
    assert {path.name for path in folder.iterdir()} == {
        *MODEL,
        "generation_config.json",
        "peft_adapter",
    }
    assert (folder / "tokenizer.json").read_text() == "own"
    requests = hub.requests
    assert (source.fetch(), hub.requests) == (folder, requests)


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (adapter_for("/no/such/model"), "names /no/such/model as its base.*does not exist"),
        (adapter_for(""), "no base_model_name_or_path"),
        (adapter_for("."), "an adapter too"),
        (adapter_for("org/base", num_virtual_tokens=8), "cannot be merged"),
        (adapter_for("") | {"adapter_config.json": "{"}, "not JSON"),
    ],
)
def test_a_bad_adapter_is_explained(tmp_path, adapter, message):
    with pytest.raises(LoadError, match=message):
        Source.of(spec(write(tmp_path, adapter))).fetch()


def test_the_identity_follows_the_weights(hub, tmp_path):
    commit = hub.push("org/repo", MODEL)
    remote = Source.of(spec("org/repo"))
    assert remote.identity() == commit == remote.fetch().name == remote.identity()
    base = write(tmp_path / "base", MODEL)
    local = [Source.of(spec(each)) for each in (base, write(tmp_path / "lora", adapter_for(base)))]
    before = [each.identity() for each in local]
    write(base, {"train.log": "1", "eval_results.json": "{}", "notes.txt": "", "train.py": ""})
    assert [each.identity() for each in local] == before
    write(base, {"model.safetensors": "new"})
    assert {each.identity() for each in local}.isdisjoint(before)
