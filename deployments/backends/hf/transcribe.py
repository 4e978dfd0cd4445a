"""Whisper. transformers reads and checks its weights, and `deployments.speech` runs them."""

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForSpeechSeq2Seq

from deployments.backends.hf.described import planned_execution
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.step_health import StepHealth
from deployments.executors.packed_linear import pack_if_chosen
from deployments.executors.quantization import quantize
from deployments.files.sources import Source
from deployments.models.description import Inexact
from deployments.protocol.model_info import TranscriptionInfo
from deployments.protocol.specs import Share, TranscriptionSpec
from deployments.protocol.speech import batch_windows
from deployments.scoring.model_files import read_tokenizer
from deployments.scoring.transformer_settings import TransformerSettings
from deployments.speech.cross_attention import CrossAttention
from deployments.speech.decoder import Decoder
from deployments.speech.encoder import Encoder
from deployments.speech.interfaces import Transcriber
from deployments.speech.transcriber import BatchingTranscriber
from deployments.speech.vocabulary import Vocabulary
from deployments.speech.whisper import Whisper, Window


def load(spec: TranscriptionSpec, share: Share) -> Transcriber:
    folder = Source.of(spec).fetch()
    tokenizer = read_tokenizer(folder, spec, TransformerSettings())
    execution, _ = planned_execution(spec, share)
    model = load_pretrained(AutoModelForSpeechSeq2Seq, folder, spec, share, quantizes=False)
    vocabulary = Vocabulary(tokenizer, model.config.vocab_size, model.generation_config)
    encoder = Encoder(model.model.encoder)
    if execution.layers == "c":
        try:
            encoder.compile(spec.source, spec.quantization)
        except Inexact as reason:
            execution = execution.on_modules(str(reason)).because(None, attention="torch")
    for layer in model.model.decoder.layers:
        layer.encoder_attn = CrossAttention(layer.encoder_attn)
    is_packed = execution.products == "c"
    parts = nn.ModuleDict({"layers": model.model, "head": model.proj_out})  # a head stays finer
    quantize(parts, spec.quantization, share.device, is_packed)
    model.proj_out = parts["head"]
    if is_packed:
        _narrow_exact_weights(model)
    execution = pack_if_chosen(model.to(share.device), execution)
    slots = batch_windows(share.max_concurrency)
    whisper = Whisper(model, encoder, Decoder(model, slots, is_packed), vocabulary, spec.timestamps)
    whisper([Window((), samples=np.zeros(1, np.float32))])  # a warm-up
    info = TranscriptionInfo(
        languages=vocabulary.codes, batch_size=slots, dtype=share.dtype, **execution.info()
    )
    language = getattr(model.generation_config, "language", None)
    return BatchingTranscriber(whisper, info, StepHealth(share.device), language)


def _narrow_exact_weights(model: nn.Module) -> None:
    """Whisper was trained in float16. The kernels then read half as much, for the same result."""
    for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
        is_wide = layer.weight.dtype is torch.float32
        if is_wide and (narrow := layer.weight.half()).float().equal(layer.weight):
            layer.weight = nn.Parameter(narrow, requires_grad=False)
