from pathlib import Path

import pytest
import yaml

from serve_app.cli.options import DEFAULT_CONFIG
from serve_app.config import (
    FAST_PATH,
    POLICY,
    ConfigError,
    fleet_application,
    parse_args,
    read_document,
    with_defaults,
)
from tests.support.fleet import document_for

ROOT = Path(__file__).parents[2]
CLEAN = DEFAULT_CONFIG.read_text()


def fleet_in(path):
    return parse_args(fleet_application(read_document(path))["args"])


def model(**keys):
    return parse_args({"models": {"m": {"kind": "chat", "source": "a/b"} | keys}}).models["m"]


def test_the_checkout_config_is_the_default_and_is_safe_with_nothing_filled_in():
    assert (ROOT / "config.yaml").read_text() == CLEAN
    filled, written = with_defaults(read_document(DEFAULT_CONFIG)), yaml.safe_load(CLEAN)
    assert filled["http_options"] == written["http_options"] == {"host": "127.0.0.1", "port": 8000}
    assert fleet_application(written)["autoscaling_policy"] == POLICY


def test_what_is_left_out_is_filled_in_and_the_rest_is_kept():
    document = document_for({}) | {"http_options": {"port": 9}}
    document["applications"][0]["runtime_env"] = {"env_vars": {"HF_TOKEN": "x"}}
    filled = with_defaults(document)
    assert filled["http_options"] == {"host": "127.0.0.1", "port": 9}
    assert filled["applications"][0]["autoscaling_policy"]
    assert {"HF_TOKEN", "RAY_SERVE_THROUGHPUT_OPTIMIZED"} <= {
        *filled["applications"][0]["runtime_env"]["env_vars"]
    }
    assert filled["controller_options"] == {"runtime_env": {"env_vars": FAST_PATH}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert fleet_in(tmp_path / "c.yaml") == fleet_in(DEFAULT_CONFIG)


def test_sizes_and_letter_case():
    assert [model(memory=m).memory for m in ("24GB", "24 GiB", "1.5gb")] == [
        24e9,
        24 * 2**30,
        1.5e9,
    ]
    typed = model(
        kind="Chat", backend="llama.cpp", dtype="BFloat16", quantization="Q8_0", device="CPU"
    )
    assert typed == model(backend="llama_cpp", dtype="bfloat16", quantization="q8_0", device="cpu")


def test_paths_may_start_at_home_or_beside_the_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "models" / "mine").mkdir(parents=True)
    sources = {"a": "~/weights", "b": "models/mine", "c": "org/repo"}
    models = {name: {"kind": "chat", "source": source} for name, source in sources.items()}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(document_for(models)))
    found = [spec.source for spec in fleet_in(tmp_path / "c.yaml").models.values()]
    assert found == [str(tmp_path / "home/weights"), str(tmp_path / "models/mine"), "org/repo"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_contxt": 9}, r"args\.models\.m: unknown key 'max_contxt'.* 'max_context'"),
        ({"replicas": {"mn": 1}}, r"args\.models\.m\.replicas: unknown key 'mn'.* 'min'"),
        ({"replicas": {"min": 3, "max": 2}}, r"replicas: max \(2\) is below min \(3\)"),
        ({"kind": "llm"}, r"args\.models\.m: .*'kind'.*chat, reranker, action, gpt"),
        ({"backend": "tensorflow"}, r"args\.models\.m\.backend: .*'vllm'"),
        ({"memory": "lots"}, r"args\.models\.m\.memory: "),
        ({"memory": 24}, r"args\.models\.m\.memory: .*unit"),
        ({"gpu_fraction": -1}, r"args\.models\.m\.gpu_fraction: .* 0"),
    ],
)
def test_a_mistake_names_its_key_and_cause_in_one_line(keys, message):
    with pytest.raises(ConfigError, match=message) as caught:
        model(**keys)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("        gpt:", "        chat:"), r"'chat' is repeated on line \d+"),
        (CLEAN.replace("        gpt:", "        ingress:"), "'ingress' is taken"),
        (CLEAN.replace("        gpt:", "        a/b:"), "'a/b' may hold only"),
        (CLEAN.replace("http_options", "http_option"), "unknown key 'http_option'.*'http_options'"),
        (CLEAN.replace("name:", "route:"), "unknown key 'route'.*'route_prefix'"),
        (CLEAN.replace("port: 8000", "port: eighty"), r"http_options\.port"),
        (CLEAN.replace("    name:", "\tname:"), r"(?s)not valid YAML.*line \d+"),
        ("models: {}", "import_path: serve_app.graph:build"),
        ("", "import_path: serve_app.graph:build"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_document(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("aliases", "problem"),
    [
        (["b"], "the alias 'b' of 'a' is taken by 'b'"),
        (["gpt-4o", "shared"], "the alias 'shared' of 'b' is taken by 'a'"),
        (["two words"], "may hold only"),
    ],
)
def test_an_alias_that_clashes_is_refused(aliases, problem):
    model = {"kind": "chat", "source": "org/model"}
    models = {"a": model | {"aliases": aliases}, "b": model | {"aliases": ["shared", "org/x"]}}
    with pytest.raises(ConfigError, match=problem):
        parse_args({"models": models})
