"""The catalog gives the imported library's answers, and a machine pays for them once."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from deployments.errors import LoadError
from deployments.files import transformers_catalog as catalog


def test_types_and_heads_are_those_of_transformers():
    for head in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM"):
        types = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
        for model_type in modeling_auto.CONFIG_MAPPING_NAMES:
            assert catalog.is_known(model_type)
            assert catalog.has_head(model_type, head) == (model_type in types)


def test_an_unknown_type_has_nothing():
    assert not catalog.is_known("toy") and not catalog.has_head("toy", "CAUSAL_LM")
    assert (catalog.config_defaults("toy"), catalog.module_traits("toy")) == ({}, None)


def test_defaults_are_those_that_the_class_declares():
    config, defaults = AutoConfig.for_model("llama"), catalog.config_defaults("llama")
    for key in ("vocab_size", "num_attention_heads", "initializer_range", "tie_word_embeddings"):
        assert defaults[key] == getattr(config, key)
    assert defaults["head_dim"] is None and config.head_dim == 128
    assert not {"architectures", "dtype", "id2label", "model_type"} & set(defaults)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", {"has_replaceable_mixers", "runs_sdpa"}),
        ("qwen3_vl_text", {"has_replaceable_mixers", "runs_sdpa"}),
        ("gpt_oss", {"has_replaceable_mixers", "has_sinks"}),
        ("qwen3_next", {"has_replaceable_mixers", "caches_states", "runs_sdpa"}),
        ("mamba", {"has_replaceable_mixers", "caches_states"}),
        ("mpnet", {"has_position_bias"}),
        ("bloom", set()),
        ("rwkv", set()),
    ],
)
def test_traits(model_type, expected):
    assert {
        name for name, holds in vars(catalog.module_traits(model_type)).items() if holds
    } == expected


def test_a_later_process_starts_no_subprocess_and_imports_no_runtime():
    catalog.module_traits("llama")
    program = (
        "import subprocess, sys\n"
        "from deployments.files import transformers_catalog as catalog\n"
        "del subprocess.run\n"
        "assert catalog.module_traits('llama').runs_sdpa\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


class TestCache:
    @pytest.fixture
    def restart(self, monkeypatch, tmp_path):
        """Forgets what this process has read. The machine's cache starts empty."""
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        read = cache(catalog._read.__wrapped__)
        monkeypatch.setattr(catalog, "_read", read)
        return read.cache_clear

    @pytest.fixture
    def surveys(self, monkeypatch, restart):
        asked, table = [], {"toy": {"heads": ["CAUSAL_LM"], "defaults": {"vocab_size": 8}}}
        monkeypatch.setattr(
            catalog, "_survey", lambda name: asked.append(name) or json.dumps(table)
        )
        return asked

    def test_one_survey_serves_until_transformers_changes(self, surveys, restart, monkeypatch):
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(catalog.is_known, ["toy"] * 8))
        restart()
        assert catalog.has_head("toy", "CAUSAL_LM") and catalog.config_defaults("toy")
        assert surveys == ["configs"]
        restart()
        monkeypatch.setattr(catalog, "version", lambda _: "99.0")
        assert catalog.is_known("toy") and surveys == ["configs"] * 2

    def test_a_cache_that_cannot_be_written_is_done_without(self, surveys, tmp_path):
        (tmp_path / "cache").touch()
        assert catalog.is_known("toy") and not catalog.is_known("other")
        assert surveys == ["configs"]

    def test_a_damaged_table_is_done_without(self, surveys, restart, tmp_path):
        catalog.is_known("toy")
        next(tmp_path.rglob("table.json")).write_text("{")
        restart()
        assert catalog.is_known("toy")

    def test_a_broken_installation_is_named_and_not_kept(self, restart, monkeypatch, tmp_path):
        (tmp_path / "transformers.py").write_text("raise ImportError('no module named regex')")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(LoadError, match=r"(?s)pip check.*no module named regex"):
            catalog.is_known("llama")
        assert not list(tmp_path.rglob("table.json"))
