"""What TextModel makes of a request, before any engine sees it."""

import json

import pytest

from deployments.engine.interfaces import LoadedModel
from deployments.errors import InvalidRequest, PromptTooLong
from deployments.protocol.messages import Conversation, Delta, GenerateRequest
from deployments.protocol.specs import ChatSpec
from deployments.text.model import TextModel
from deployments.tokenization.hf import HfTokenizer
from tests.support.gguf_files import save_model
from tests.support.models import cpu_share
from tests.support.reply_formats import SAMPLES
from tests.support.tiny_tokenizers import TEMPLATE, save_byte_level

HELLO = Conversation([{"role": "user", "content": "Hello"}])


class RecordingEngine:
    async def generate(self, job):
        self.job = job
        yield Delta(finish_reason="stop")


def model_of(tokenizer, source="unused", **settings):
    spec = ChatSpec(source=str(source), **settings)
    return TextModel(
        LoadedModel(RecordingEngine(), tokenizer, 576), spec, cpu_share(max_context=64)
    )


async def job_of(model, prompt, **fields):
    await model.complete(GenerateRequest(prompt, **fields))
    return model.engine.job


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    save_byte_level(folder := tmp_path_factory.mktemp("bos"), "llama3")
    return HfTokenizer.load(folder)


async def test_add_special_tokens(with_bos):
    model, bos = model_of(with_bos), with_bos.control_tokens["<|im_start|>"]
    for prompt, counts in [("Hello", [1, 1, 0]), (HELLO, [1, 2, 1])]:
        jobs = [await job_of(model, prompt, add_special_tokens=a) for a in (None, True, False)]
        assert [job.prompt_ids.count(bos) for job in jobs] == counts


async def test_a_prompt_that_starts_with_bos_gets_no_second(with_bos):
    expected = with_bos.encode("Hello", add_bos=True)
    model, prompt = model_of(with_bos), "<|im_start|>Hello"
    assert (await job_of(model, prompt)).prompt_ids == model.tokenize(prompt) == expected
    assert model.tokenize("<|im_start|>" + prompt) == [expected[0], *expected]


async def test_truncation_keeps_the_end_of_the_prompt(with_bos):
    model, text = model_of(with_bos), "<|im_end|> the license" * 1000
    for prompt in (text, Conversation([{"role": "user", "content": text}])):
        short = (
            prompt[-660:]
            if prompt is text
            else Conversation([{"role": "user", "content": text[-660:]}])
        )
        whole = model.tokenize(short)
        assert (await job_of(model, prompt, truncate_prompt_tokens=5)).prompt_ids == whole[-5:]
        job = await job_of(model, prompt, truncate_prompt_tokens=-1, max_tokens=20)
        assert (job.prompt_ids, job.max_tokens) == (whole[-44:], 20)
    with pytest.raises(InvalidRequest, match="no room"):
        await job_of(model, text, truncate_prompt_tokens=-1, max_tokens=64)


async def test_a_long_prompt_is_refused_with_its_length_and_the_maximum(with_bos):
    for settings, maximum in [({}, 63), ({"max_input_tokens": 10}, 10)]:
        with pytest.raises(
            PromptTooLong, match=f"^prompt is too long: 70 tokens > {maximum} max"
        ) as e:
            await job_of(model_of(with_bos, **settings), [5] * 70)
        assert (e.value.tokens, e.value.maximum) == (70, maximum)


async def test_sampling_defaults_rank_below_the_config_and_the_request(with_bos, tmp_path):
    save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    model = model_of(with_bos, tmp_path)
    assert (await job_of(model, "Hi")).sampling.top_k == 1
    model.reconfigure(ChatSpec(source=str(tmp_path), sampling={"top_k": 2}, max_output_tokens=3))
    job = await job_of(model, "Hi")
    assert (job.sampling.top_k, job.max_tokens) == (2, 3)
    assert (await job_of(model, "Hi", sampling={"top_k": 4})).sampling.top_k == 4


async def test_the_stops_and_bans_of_a_models_files_reach_the_job(with_bos, tmp_path):
    save_model(tmp_path)
    rules = {"stop_strings": ["END"], "min_new_tokens": 2, "suppress_tokens": [7]}
    (tmp_path / "generation_config.json").write_text(json.dumps(rules))
    job = await job_of(model_of(with_bos, tmp_path), "Hi", stop=["."])
    assert (job.stop, job.min_tokens) == ((".", "END"), 2) and job.sampling.logit_bias[7] <= -100


@pytest.mark.parametrize("tokenizer", ["hf-special", "gguf-special"], indirect=True)
async def test_a_formats_markers_stay_in_a_chat_reply_and_its_end_tokens_end_it(tokenizer):
    model, ids = (
        model_of(tokenizer, chat_template=SAMPLES["harmony"].template),
        tokenizer.control_tokens,
    )
    job = await job_of(model, HELLO)
    assert ids["<|call|>"] in job.eos_ids
    assert (
        tokenizer.decode(tokenizer.encode("<|channel|><arg_key>"), job.shown_ids) == "<|channel|>"
    )
    job = await job_of(model, "Hello")
    assert not job.shown_ids and job.eos_ids == tokenizer.eos_ids


def test_a_template_that_only_the_processor_has(tmp_path):
    save_byte_level(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": config.pop("chat_template")})
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    info = model_of(HfTokenizer.load(tmp_path)).tokenizer_info()
    assert (info["chat_template"], info["eos_token"]) == (TEMPLATE, "<|im_end|>")
