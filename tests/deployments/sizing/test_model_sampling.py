import json
import re

import gguf
import pytest
from transformers import AutoTokenizer, GenerationConfig

from deployments import LLM
from deployments.errors import LoadError
from deployments.protocol.specs import SamplingDefaults
from deployments.sizing.model_sampling import (
    NOT_APPLIED,
    ModelDefaults,
    model_defaults,
)
from tests.support.edited_models import edit_json
from tests.support.gguf_files import converted, save_model
from tests.support.models import plain_greedy
from tests.support.planning import CONFIGS, spec, write_model


def with_generation_config(tmp_path, content):
    folder = write_model(tmp_path / "m", CONFIGS["135m"])
    (folder / "generation_config.json").write_text(json.dumps(content))
    return folder


def test_the_models_defaults_lie_between_the_kinds_and_the_configs(tmp_path):
    folder = with_generation_config(tmp_path, {"top_k": 1, "temperature": 0.2, "eos_token_id": 2})
    chat = spec(folder, sampling={"temperature": 0.9})
    sampling = chat.default_sampling(model_defaults(chat).sampling)
    assert (sampling.top_k, sampling.temperature, sampling.top_p) == (1, 0.9, 0.95)
    assert model_defaults(spec(folder, "action")).sampling == {}


@pytest.mark.parametrize(("sampling", "different_replies"), [({}, 1), ({"top_k": 0}, 3)])
def test_top_k_1_makes_every_seed_give_one_reply(tmp_path, sampling, different_replies):
    save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with LLM(tmp_path, device="cpu", sampling=sampling) as llm:
        replies = {llm.generate("Hi", max_tokens=6, temperature=1, seed=n).text for n in range(3)}
    assert len(replies) == different_replies


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"do_sample": False}, {"temperature": 0}),
        ({"top_k": -1, "top_p": None}, {"top_k": 0}),
        ({"top_p": 7, "min_p": "some", "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ([], {}),
    ],
)
def test_odd_values(tmp_path, content, expected):
    assert model_defaults(spec(with_generation_config(tmp_path, content))).sampling == expected


def test_a_gguf_files_own_keys(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.95)
    writer.add_sampling_temp(0.7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert model_defaults(spec(tmp_path)).sampling == {
        "top_k": 20,
        "top_p": 0.95,
        "temperature": 0.7,
    }


@pytest.mark.parametrize("kind", ["chat", "gpt"])
@pytest.mark.parametrize(
    "content",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"bad_words_ids": [[5], [6, 7]]},
        {"sequence_bias": [[[6, 7], 2.0]]},
        {"suppress_tokens": "all"},
    ],
)
def test_a_setting_that_the_engine_lacks_is_refused(tmp_path, kind, content):
    cause = rf"generation_config\.json in .* sets {next(iter(content))} to .* remove the key"
    with pytest.raises(LoadError, match=cause):
        model_defaults(spec(with_generation_config(tmp_path, content), kind))


def test_bans_a_minimum_and_a_stop_string_give_the_reply_of_transformers(tmp_path):
    plain = save_model(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"]
    free = plain_greedy(plain, prompt, 12)
    content = {"suppress_tokens": free[:1], "sequence_bias": [[[2], 50.0]], "min_new_tokens": 8}
    plain.generation_config.update(**content)
    ids = plain_greedy(plain, prompt, 12)
    assert (len(ids), ids[-1]) == (9, 2)  # the bias ends it as soon as it may end
    whole = tokenizer.decode(ids, skip_special_tokens=True)

    def reply(**content):
        edit_json(tmp_path / "generation_config.json", **content)
        with LLM(tmp_path, device="cpu") as llm:
            return llm.generate("Hi", max_tokens=12, temperature=0).text.strip()

    assert reply(**content) == whole.strip()
    stop = re.findall(r"[a-z]{2}", whole)[-1]
    cut = reply(
        min_new_tokens=0, sequence_bias=[], suppress_tokens=[*free[:1], 2], stop_strings=stop
    )
    assert cut == whole.partition(stop)[0].strip()


def test_a_conversion_keeps_the_settings(tmp_path):
    save_model(tmp_path)
    content = {"top_k": 3, "stop_strings": "END", "min_new_tokens": 2, "suppress_tokens": [9]}
    content |= {"eos_token_id": 2, "bad_words_ids": [[2], [8]], "sequence_bias": [[[7], 1.5]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(content))
    expected = ModelDefaults({"top_k": 3}, {7: 1.5, 8: -100, 9: -100}, ("END",), 2)
    assert model_defaults(spec(tmp_path)) == model_defaults(spec(converted(tmp_path))) == expected


def test_transformers_own_defaults_and_unknown_keys_say_nothing(tmp_path):
    old = GenerationConfig._get_default_generation_params() | {"chat_format": "chatml"}
    folder = write_model(tmp_path / "m", CONFIGS["135m"] | old | {"repetition_penalty": 1.2})
    assert model_defaults(spec(folder)) == ModelDefaults({"repetition_penalty": 1.2})


def test_an_openllm_exports_settings_stay_ignored(tmp_path):
    folder = write_model(tmp_path / "m", {"block_size": 64, "n_embd": 8})
    (folder / "generation_config.json").write_text('{"eos_token_id": 1, "num_beams": 2}')
    assert model_defaults(spec(folder, "gpt")) == ModelDefaults()


def test_every_key_of_the_installed_transformers_is_applied_refused_or_harmless():
    applied = {"do_sample", "eos_token_id", "stop_strings", "min_new_tokens", "suppress_tokens"}
    applied |= {"bad_words_ids", "sequence_bias", *SamplingDefaults.model_fields}
    harmless = re.compile(
        r"max_(length|new_tokens|time)|forced_eos_token_id|num_return_sequences"  # the request's
        r"|early_stopping|length_penalty|diversity_penalty|num_beam_groups|low_memory"  # of beams
        r"|.*(cache|compile|batching|chunk|assistant|lookup|matching|lookbehind|speculation).*"
        r"|use_mtp|output_.*|return_dict_in_generate|renormalize_logits|remove_invalid_values"
        r"|(pad|bos|decoder_start)_token_id|transformers_version|_.*"
    )
    others = vars(GenerationConfig()).keys() - applied - NOT_APPLIED.keys()
    assert [key for key in others if not harmless.fullmatch(key)] == []
