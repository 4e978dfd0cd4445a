"""Vectors from ONNX Runtime, against sentence-transformers."""

import shutil
from contextlib import closing

import pytest

from deployments.backends.onnx import embed
from deployments.errors import LoadError
from deployments.protocol.specs import EmbeddingSpec
from tests.deployments.backends.onnx import onnx_files
from tests.support import tiny_embedders as tiny
from tests.support.models import cpu_share

pytestmark = pytest.mark.slow  # an export takes seconds


def load(source):
    return closing(embed.load(EmbeddingSpec(source=str(source)), cpu_share("onnx")))


async def test_an_export_equals_sentence_transformers_and_serves_as_a_ready_file(tmp_path, exports):
    layers = tiny.dense_layers(2 * tiny.WIDTH)
    folder = tiny.save_embedder(tmp_path / "embedder", pooling=("max", "mean"), layers=layers)
    expected = tiny.reference(folder).encode(tiny.TEXTS)
    with load(folder) as embedder:
        tiny.assert_close(await tiny.vectors(embedder), expected)

    ready = shutil.copytree(folder, tmp_path / "ready")
    (ready / "model.safetensors").unlink()
    export = next(exports.glob("**/embedder*/*/model.onnx"))
    shutil.copytree(export.parent, ready, dirs_exist_ok=True)
    with load(ready) as embedder:
        tiny.assert_close(await tiny.vectors(embedder), expected)

    onnx_files.save_signature(ready / "model.onnx", ["input_ids", "attention_mask"], "logits")
    with pytest.raises(LoadError, match="Is it a reranker"):
        load(ready)
