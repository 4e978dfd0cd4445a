import json

import gguf
import pytest

from deployments import LLM
from deployments.sizing.model_sampling import model_sampling
from tests.support.gguf_files import save_model
from tests.support.planning import CONFIGS, spec, write_model


def with_generation_config(tmp_path, content):
    folder = write_model(tmp_path / "m", CONFIGS["135m"])
    (folder / "generation_config.json").write_text(json.dumps(content))
    return folder


def test_the_models_defaults_lie_between_the_kinds_and_the_configs(tmp_path):
    folder = with_generation_config(tmp_path, {"top_k": 1, "temperature": 0.2, "eos_token_id": 2})
    chat = spec(folder, sampling={"temperature": 0.9})
    sampling = chat.default_sampling(model_sampling(chat))
    assert (sampling.top_k, sampling.temperature, sampling.top_p) == (1, 0.9, 0.95)
    assert model_sampling(spec(folder, "action")) == {}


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
    assert model_sampling(spec(with_generation_config(tmp_path, content))) == expected


def test_a_gguf_files_own_keys(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.95)
    writer.add_sampling_temp(0.7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert model_sampling(spec(tmp_path)) == {"top_k": 20, "top_p": 0.95, "temperature": 0.7}
