import shutil

import pytest
from transformers import AutoModelForSequenceClassification

from deployments.backends.onnx import score as onnx_scorer
from deployments.errors import LoadError
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import RerankerSpec
from tests.deployments.backends.onnx import onnx_files
from tests.support import tiny_rerankers as tiny
from tests.support.models import MINILM, cpu_share, fetch
from tests.support.tiny_rerankers import BERLIN, BERLIN_MARGINS, PAIRS

pytestmark = pytest.mark.slow  # an export takes seconds

BERLIN_PAIRS = [(BERLIN, document) for document in BERLIN_MARGINS]


@pytest.fixture
def load():
    scorers = []

    def load(source, **settings):
        spec = RerankerSpec(source=str(source), **settings)
        scorers.append(onnx_scorer.load(spec, cpu_share("onnx")))
        return scorers[-1]

    yield load
    for scorer in scorers:
        scorer.close()


@pytest.fixture(scope="module")
def two_labels(tmp_path_factory):
    """XLM-RoBERTa has no segments."""
    return tiny.save_cross_encoder(tmp_path_factory.mktemp("two-labels"), num_labels=2)


@pytest.fixture
def without_weights(tmp_path, two_labels):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(two_labels, tmp_path / "ready", ignore=ignore)


async def margins(scorer, pairs=PAIRS):
    return [score.margin for score in await scorer.score(ScoreRequest(pairs))]


async def test_a_decoder_classifier_without_a_pad_token(load, tmp_path):
    tiny.save_qwen3(
        tmp_path, AutoModelForSequenceClassification, "qwen2", num_labels=1, pad_token_id=None
    )
    expected = tiny.direct_cross_encoder(tmp_path, PAIRS)
    assert await margins(load(tmp_path, family="cross_encoder")) == pytest.approx(
        expected, abs=1e-4
    )


async def test_minilm_gives_the_reference_margins_and_those_of_transformers(load):
    scorer = load(MINILM)
    assert await margins(scorer, BERLIN_PAIRS) == pytest.approx(
        list(BERLIN_MARGINS.values()), abs=1e-3
    )
    pairs = [*PAIRS, (BERLIN, "Berlin has many people. " * 400)]
    expected = tiny.direct_cross_encoder(fetch(MINILM), pairs, truncation=True)
    assert await margins(scorer, pairs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.05), ("int4", 0.3)])
async def test_quantised_minilm_stays_near_the_reference(load, quantization, tolerance):
    found = await margins(load(MINILM, quantization=quantization), BERLIN_PAIRS)
    assert found == pytest.approx(list(BERLIN_MARGINS.values()), abs=tolerance)
    assert found != pytest.approx(list(BERLIN_MARGINS.values()), abs=1e-4)


async def test_an_export_serves_as_a_ready_file(load, two_labels, without_weights, exports):
    expected = pytest.approx(tiny.direct_cross_encoder(two_labels, PAIRS), abs=1e-4)
    assert await margins(load(two_labels)) == expected
    export = next(exports.glob("**/two-labels*/*/model.onnx"))
    shutil.copytree(export.parent, without_weights, dirs_exist_ok=True)
    scorer = load(without_weights)
    assert await margins(scorer) == expected
    assert scorer.info.batch_size > 1

    onnx_files.with_one_scale_per_batch(export, without_weights / "int8.onnx")
    assert load(without_weights / "int8.onnx").info.batch_size == 1


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (["input_ids"], "logits", "no input attention_mask"),
        (["input_ids", "attention_mask", "pixels"], "logits", "unknown input, pixels"),
        (["input_ids", "attention_mask"], "last_hidden_state", "Is it an embedding model"),
        (["input_ids", "attention_mask", "token_type_ids"], "logits", "gave logits of shape"),
    ],
)
def test_a_file_of_another_signature_is_refused(load, without_weights, inputs, output, message):
    with pytest.raises(LoadError, match=message):
        load(onnx_files.save_signature(without_weights / "model.onnx", inputs, output))


def test_other_families_are_refused(load, tmp_path):
    with pytest.raises(LoadError, match="runs cross-encoders, not qwen3"):
        load(tiny.save_qwen3(tmp_path))
