"""Runs a batch of windows: the encoder on each, and then the decoder on all of them together."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interrupt import check_interrupt
from deployments.executors.packed_linear import held_by
from deployments.media.pauses import FRAME
from deployments.scoring.inputs import Encoded
from deployments.speech.alignment import Aligner
from deployments.speech.decoder import Decoder
from deployments.speech.encoder import Encoder
from deployments.speech.search import Hypothesis, choose
from deployments.speech.vocabulary import Vocabulary

_TEMPERATURE_STEP = 0.2  # after a loop
_MOST_TOKENS_PER_FRAME, _SPARE_TOKENS = 0.6, 32  # 30 a second, which no script needs


@dataclass(frozen=True, kw_only=True)
class Window(Encoded):
    """`ids` is the prompt."""

    samples: np.ndarray  # float32
    language: str | None = None
    translate: bool = False
    temperature: float = 0
    word_times: bool = False
    weight: int = 1  # in the batcher's queue, where a lighter one overtakes

    @property
    def tokens(self) -> int:
        return self.weight


@dataclass
class Reading:
    """What the model makes of a window."""

    window: Window
    language: str
    language_probability: float
    no_speech_probability: float
    prefix: list[int]
    hypothesis: Hypothesis
    token_frames: np.ndarray | None = None  # of the text's tokens, with `word_times`
    decode_s: float = 0.0  # of its batch, after the encoder


class Whisper:
    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        decoder: Decoder,
        vocabulary: Vocabulary,
        timestamps: bool,
    ) -> None:
        """`model` is transformers', whose weights the encoder and the decoder run."""
        self.vocabulary, self._timestamps = vocabulary, timestamps
        self._model, self._encoder, self._decoder = model, encoder, decoder
        self.most_prompt_tokens = self._decoder.context // 2 - 1
        self._aligner = Aligner(self._decoder, _alignment_heads(model))
        self._suppressed = torch.zeros(model.config.vocab_size, device=self._decoder.device)
        self._suppressed[vocabulary.suppressed] = -math.inf

    def held(self) -> Iterable[object]:
        return [*held_by(self._model), *self._encoder.held(), *self._decoder.held()]

    @torch.inference_mode()
    def __call__(self, windows: Sequence[Window]) -> list[Reading]:
        decoder, count = self._decoder, len(windows)
        for slot, window in enumerate(windows):
            decoder.audio.put(slot, self._encoder(window.samples))
        # Without a prompt, which would sway both the language and whether there is speech.
        first = decoder.head(decoder.states(0, [[self.vocabulary.start]] * count, [0] * count))
        readings = [self._open(*each) for each in zip(windows, first[:, 0].float(), strict=True)]
        running = list(readings)  # by slot
        for slot, reading in enumerate(running):
            self._read_prefix(slot, reading)
        decoding_s = time.monotonic()
        while running:
            if first.is_cpu:
                check_interrupt()
            self._step(running)
            for slot in reversed(range(len(running))):
                if running[slot].hypothesis.is_done and not self._try_again(running[slot]):
                    self._finish(slot, running)
        decoder.audio.clear()
        for reading in readings:
            reading.decode_s = time.monotonic() - decoding_s
        return readings

    def _open(self, window: Window, logits: Tensor) -> Reading:
        vocabulary, language, probability = self.vocabulary, window.language or "en", 1.0
        if vocabulary.is_multilingual and not window.language:
            best = logits[list(vocabulary.languages.values())].softmax(0).max(0)
            language, probability = vocabulary.codes[int(best.indices)], float(best.values)
        prefix = [*window.ids, *vocabulary.task_tokens(language, window.translate)]
        prefix += [] if self._timestamps else [vocabulary.no_timestamps]
        frames = math.ceil(len(window.samples) / FRAME)
        plausible = _SPARE_TOKENS + int(_MOST_TOKENS_PER_FRAME * frames)
        room = min(self._decoder.context - len(prefix) - 1, plausible)
        hypothesis = Hypothesis(vocabulary, frames, room, window.temperature, self._timestamps)
        no_speech = float(logits.softmax(0)[vocabulary.no_speech])
        return Reading(window, language, probability, no_speech, prefix, hypothesis)

    def _read_prefix(self, slot: int, reading: Reading) -> None:
        """All but its last token, which the first step reads."""
        if len(reading.prefix) > 1:
            self._decoder.states(slot, [reading.prefix[:-1]], [0])

    def _step(self, running: Sequence[Reading]) -> None:
        hypotheses = [each.hypothesis for each in running]
        tokens = [(each.hypothesis.tokens or each.prefix)[-1:] for each in running]
        starts = [len(each.prefix) + len(each.hypothesis.tokens) - 1 for each in running]
        logits = self._decoder.head(self._decoder.states(0, tokens, starts))[:, 0]
        choose(logits, hypotheses, self._suppressed)

    def _try_again(self, reading: Reading) -> bool:
        """A loop starts over at a higher temperature. The slot still has its audio and prefix."""
        old = reading.hypothesis
        if not old.is_looping or (temperature := round(old.temperature + _TEMPERATURE_STEP, 2)) > 1:
            return False
        reading.hypothesis = Hypothesis(
            self.vocabulary, old.frames, old.room, temperature, self._timestamps
        )
        return True

    def _finish(self, slot: int, running: list[Reading]) -> None:
        """The last window moves into its slot."""
        reading, vocabulary = running[slot], self.vocabulary
        text = [token for span in reading.hypothesis.spans() for token in span.tokens]
        if reading.window.word_times and text:
            task = vocabulary.task_tokens(reading.language, reading.window.translate)
            prefix, frames = [*task, vocabulary.no_timestamps], reading.hypothesis.frames
            reading.token_frames = self._aligner.token_frames(slot, prefix, text, frames)
        last = running.pop()
        if slot < len(running):
            self._decoder.move(len(running), slot, len(last.prefix) + len(last.hypothesis.tokens))
            running[slot] = last


def _alignment_heads(model: Any) -> list[tuple[int, int]]:
    """Those that its maker lists, or else all of its later half.

    A distilled model may still list those of its teacher's layers.
    """
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    listed = getattr(model.generation_config, "alignment_heads", None) or ()
    if listed and all(layer < layers and head < heads for layer, head in listed):
        return [(layer, head) for layer, head in listed]
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
