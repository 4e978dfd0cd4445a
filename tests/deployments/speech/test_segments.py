"""From tokens to segments and words: the rules that a real model shows only now and then."""

import numpy as np
import pytest
from transformers import GenerationConfig

from deployments.speech.alignment import first_columns
from deployments.speech.search import Hypothesis
from deployments.speech.segments import hear
from deployments.speech.vocabulary import Vocabulary
from deployments.speech.whisper import Reading, Window
from tests.support.models import hub_tokenizer
from tests.support.speech import WHISPER


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(hub_tokenizer(WHISPER), 51865, GenerationConfig())


def written(vocabulary, *parts, ends=True, room=440):
    """A hypothesis of 30 s from texts, and times in seconds."""
    hypothesis = Hypothesis(vocabulary, 1500, room, 0, True)
    for part in parts:
        is_text = isinstance(part, str)
        tokens = vocabulary.prompt_tokens(part, 999)[1:] if is_text else [50364 + 50 * part]
        for token in tokens:
            if not hypothesis.is_done:
                hypothesis.add(token, -0.1)
    if ends and not hypothesis.is_done:
        hypothesis.add(vocabulary.end, -0.1)
    return hypothesis


def heard(hypothesis, *sounds_s):
    sound = np.zeros(1500, bool)
    for start_s, end_s in sounds_s:
        sound[50 * start_s : 50 * end_s] = True
    reading = Reading(Window((), samples=np.zeros(0)), "en", 1, 0.01, [], hypothesis)
    found = hear(reading, sound, 3600, False)
    return [(s.text, s.start_s - 3600, s.end_s - 3600) for s in found.segments], found.unread_from


def test_text_over_silence_is_dropped_and_times_close_in_on_the_sound(vocabulary):
    hypothesis = written(vocabulary, 0, "Hello.", 10, 15, "Thanks for watching!", 30)
    assert heard(hypothesis, (3, 5)) == (
        [(" Hello.", pytest.approx(2.8), pytest.approx(5.2))],
        None,
    )


def test_sound_after_the_last_segment_is_read_again(vocabulary):
    stopped = written(vocabulary, 0, "One.", 4)
    out_of_room = written(vocabulary, 0, "One.", 4, 4, "Two and three and four", room=8)
    for hypothesis in (stopped, out_of_room):
        assert heard(hypothesis, (0, 20)) == ([(" One.", 0, 4)], 200)


def test_a_loop_is_told_from_a_speaker_who_repeats(vocabulary):
    looping = written(vocabulary, 0, "Fine.", 25, 25, "and so on " * 200)
    assert looping.is_looping and len(looping.tokens) < 80
    assert heard(looping, (0, 30))[0] == [(" Fine.", 0, 25)]
    parts = [part for n in range(10) for part in (3 * n, "Please hold the line.", 3 * n + 3)]
    assert not written(vocabulary, *parts).is_looping


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ('He said "don\'t", twice.', "en", [" He", " said", ' "don\'t",', " twice."]),
        ("¿ Qué 🙂 pasa?", "es", [" ¿ Qué", " 🙂 pasa?"]),
        ("鬱。猫", "zh", [" 鬱。", "猫"]),
    ],
)
def test_words_hold_whole_characters_and_their_punctuation(vocabulary, text, code, words):
    tokens = vocabulary.prompt_tokens(text, 99)[1:]
    found = vocabulary.split_words(tokens, code)
    assert [word for word, _ in found] == words and sum(n for _, n in found) == len(tokens)


def test_a_prompt_stays_text(vocabulary):
    prompt = "<|endoftext|><|fr|><|0.00|>"
    assert vocabulary.decode(vocabulary.prompt_tokens(prompt, 99)) == f" {prompt}"


def test_the_warping_path_follows_the_cheap_cells():
    starts = [0, 3, 4, 11, 12]
    costs = np.random.default_rng(0).uniform(0.5, 1, (5, 20))
    for row, (start, end) in enumerate(zip(starts, [*starts[1:], 20], strict=True)):
        costs[row, start:end] = -1
    assert first_columns(costs).tolist() == starts
