"""Tiny random embedding models, saved and run by sentence-transformers itself."""

import json

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, T5EncoderModel

from deployments.protocol.messages import EmbedRequest
from tests.support.tiny_rerankers import PAIRS, save_cross_encoder, save_qwen3

ALL_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
TEXTS = [document for _, document in PAIRS] + ["tea </s> [SEP] tea"]
PROMPTS = {"query": "What is ", "document": "Green tea is the capital of "}
WIDTH = 64


class _T5Encoder:
    from_config = T5EncoderModel


def save_embedder(
    folder,
    model_type="xlm-roberta",
    pooling="mean",
    layers=(),
    include_prompt=True,
    lower_case=False,
    **settings,
):
    """`layers` follow the pooling. `settings` are SentenceTransformer's, such as `prompts`."""
    if model_type == "qwen3":
        save_qwen3(folder, AutoModel)
    else:
        save_cross_encoder(folder, model_type, _T5Encoder if model_type == "t5" else AutoModel)
    body = modules.Transformer(str(folder), max_seq_length=128, do_lower_case=lower_case)
    pooler = modules.Pooling(WIDTH, pooling, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[body, pooler, *layers], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def save_modules(folder):
    """The least that makes an embedder of a folder, written without loading its model."""
    listed = {"": "Transformer", "1_Pooling": "Pooling"}
    entries = [{"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in listed.items()]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    return folder


def dense_layers(inputs=WIDTH):
    torch.manual_seed(0)
    return [
        modules.Dense(inputs, 48),
        modules.Normalize(),
        modules.Dense(48, 32, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]


def reference(source):
    return SentenceTransformer(str(source), device="cpu")


async def vectors(embedder, texts=TEXTS, **options):
    found = await embedder.embed(EmbedRequest(texts, **options))
    return np.stack([np.frombuffer(each.data, "<f4") for each in found])


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)
