"""Our Whisper against transformers', on random weights of other shapes and on a real model."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from deployments.backends.loading import load_model
from deployments.errors import InvalidRequest
from deployments.protocol.specs import TranscriptionSpec
from deployments.protocol.speech import TranscribeRequest
from deployments.sizing.shares import standalone_share
from deployments.sleep.suspension import suspension_of
from deployments.speech.whisper import Window
from tests.support.models import fetch, hub_tokenizer
from tests.support.speech import RATE, SENTENCES, WHISPER, clip, noise, pcm, word_errors

SLOW = pytest.mark.slow


def load(source, **settings):
    spec = TranscriptionSpec(source=str(source), **settings)
    return load_model(spec, [standalone_share(spec, "cpu")])


def request(samples, **options):
    return TranscribeRequest(pcm(samples).tobytes(), **options)


def text_of(transcript):
    return "".join(segment.text for segment in transcript.segments)


def features(samples, bins=80):
    extract = WhisperFeatureExtractor(feature_size=bins)
    return extract(samples, sampling_rate=RATE, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def loaded():
    yield (loaded := load(WHISPER))
    loaded.model.close()


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """Shaped as large-v3-turbo is: 128 mel bins, fewer decoder layers, and saved in float16."""
    folder = tmp_path_factory.mktemp("distilled")
    torch.manual_seed(0)
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 128, "init_std": 0.1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "num_mel_bins": 128}
    model = WhisperForConditionalGeneration(
        WhisperConfig(encoder_layers=3, decoder_layers=2, **sizes)
    )
    for tensor in model.parameters():
        tensor.data += 0.2 * torch.randn_like(tensor) * (tensor.ndim == 1)
    model.generation_config = GenerationConfig(alignment_heads=[[7, 0]], is_multilingual=False)
    model.half().save_pretrained(folder)
    hub_tokenizer(WHISPER).save_pretrained(folder)
    return folder, model.float().eval()


@pytest.mark.parametrize(
    ("settings", "layers", "error"),
    [
        ({}, "c", 1e-4),
        ({"kernels": "plain"}, "transformers", 1e-4),
        pytest.param({"kernels": "plain", "dtype": "bfloat16"}, "transformers", 0.1, marks=SLOW),
        pytest.param({"quantization": "int8"}, "c", 0.1, marks=SLOW),
    ],
)
@torch.inference_mode()
def test_logits_equal_transformers_in_steps_and_after_a_move(distilled, settings, layers, error):
    folder, reference = distilled
    transcriber = load(folder, **settings).model
    assert transcriber.info.execution["layers"] == layers
    whisper, ids = transcriber._batcher._forward, list(range(100, 112))
    decoder = whisper._decoder
    for slot, samples in enumerate((clip(1), clip(0))):
        decoder.audio.put(slot, whisper._encoder(samples))
    states = [decoder.states(1, [ids[:8]], [0])[0]]
    states += [decoder.states(0, [[5], [ids[at]]], [at - 8, at])[1] for at in (8, 9)]
    decoder.move(1, 0, 10)
    states += [decoder.states(0, [[ids[at]]], [at])[0] for at in (10, 11)]
    expected = reference(features(clip(0), 128), decoder_input_ids=torch.tensor([ids])).logits[0]
    assert (decoder.head(torch.cat(states)) - expected).norm() < error * expected.norm()
    transcriber.close()


@SLOW
@torch.no_grad()
def test_a_lora_is_merged(distilled, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    base = WhisperForConditionalGeneration.from_pretrained(distilled[0], dtype=torch.float32)
    (tuned := get_peft_model(base, config).eval()).save_pretrained(tmp_path)
    transcriber, ids = load(tmp_path).model, [[100, 101]]
    whisper = transcriber._batcher._forward
    whisper._decoder.audio.put(0, whisper._encoder(clip(1)))
    found = whisper._decoder.head(whisper._decoder.states(0, ids, [0]))
    expected = tuned(features(clip(1), 128), decoder_input_ids=torch.tensor(ids)).logits
    assert (found - expected).norm() < 1e-4 * expected.norm()
    transcriber.close()


async def test_a_model_for_english_alone_without_timestamps(distilled):
    transcriber = load(distilled[0], timestamps=False).model
    assert transcriber.info.languages == ["en"]
    for options, field in (({"language": "de"}, "language"), ({"translate": True}, "model")):
        with pytest.raises(InvalidRequest) as refusal:
            await transcriber.transcribe(TranscribeRequest(**options))
        assert refusal.value.field == field
    window = Window((), samples=clip(1)[: RATE // 5], word_times=True)
    [reading] = transcriber._batcher._forward([window])
    vocabulary, tokens = reading.hypothesis.vocabulary, reading.hypothesis.tokens
    assert reading.prefix == [vocabulary.start, vocabulary.no_timestamps]
    assert max(tokens) < vocabulary.end and len(reading.token_frames) == len(tokens) + 1
    transcriber.close()


async def test_a_batch_gives_the_tokens_of_transformers_before_and_after_sleep(loaded):
    reference = WhisperForConditionalGeneration.from_pretrained(fetch(WHISPER))
    clips = [pcm(clip(index)) / np.float32(32768) for index in (1, 2)]
    generated = reference.generate(features(clips), return_timestamps=True, task="transcribe")
    expected = [[token for token in row if token < 50257] for row in generated.tolist()]
    suspension = suspension_of(loaded.model, loaded.share)
    suspension.sleep()
    suspension.wake()
    found = await asyncio.gather(*(loaded.model.transcribe(request(each)) for each in clips))
    assert [[t for s in each.segments for t in s.tokens] for each in found] == expected
    assert {each.language for each in found} == {"english"}


async def test_very_quiet_speech_is_heard(loaded):
    transcript = await loaded.model.transcribe(request(clip(4) * 0.003))
    assert word_errors(SENTENCES[4], text_of(transcript)) < 0.3


@SLOW
async def test_sounds_that_are_not_speech_give_no_text(loaded):
    time_s = np.arange(10 * RATE) / RATE
    beeps = 0.3 * np.sin(2 * np.pi * 880 * time_s) * (time_s % 1 < 0.2)
    knocks = noise(10, 0.3) * np.exp(-40 * (time_s % 0.7))
    waves = noise(10, 0.05) * (1.1 + np.sin(2 * time_s))
    for samples in (beeps, knocks, waves, knocks[: RATE // 2]):
        assert text_of(await loaded.model.transcribe(request(samples))) == ""


@SLOW
async def test_no_speech_is_dropped_after_a_pause_or_because_it_repeats(loaded):
    paused = np.concatenate([clip(1), noise(20, 0.001), clip(4)])
    repeated = np.concatenate([clip(1)] * 4 + [clip(4)])
    for samples, said in ((paused, (1, 4)), (repeated, (1, 1, 1, 1, 4))):
        transcript = await loaded.model.transcribe(request(samples))
        assert word_errors(" ".join(SENTENCES[n] for n in said), text_of(transcript)) < 0.35


@SLOW
async def test_a_prompt_sets_the_spelling_and_only_its_end_counts(loaded):
    plain = request(clip(0), language="en")
    prompted = replace(plain, prompt="Hello. " * 999 + "Mr. Jon Dashwoode met Mr. Jon Dashwoode.")
    assert "Jon Dashwoode" not in text_of(await loaded.model.transcribe(plain))
    assert "Jon Dashwoode" in text_of(await loaded.model.transcribe(prompted))
