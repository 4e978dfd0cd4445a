"""`/classify` and `/predict` on a real DistilBERT, against transformers' pipeline."""

import pytest
from transformers import pipeline

from tests.support.models import fetch
from tests.support.speech import SST2

TEXTS = ["What a lovely day!", "The train is late again.", "It is a film. [SEP] Naïve 映画 🙂", ""]
LONG = "Dull. " * 400 + "A triumph. " * 200


@pytest.fixture(scope="module")
def expected():
    classify = pipeline("text-classification", str(fetch(SST2)), top_k=None, device="cpu")

    def scores(text, **options):
        found = classify([text], **options)[0]
        return [each | {"score": pytest.approx(each["score"], abs=2e-5)} for each in found]

    return scores


def test_classify_in_the_form_of_vllm(fleet, expected):
    answer = fleet.http.post("/classify", json={"model": "classifier", "input": TEXTS}).json()
    for index, (text, found) in enumerate(zip(TEXTS, answer["data"], strict=True)):
        ranked = expected(text)
        probs = [each["score"] for each in sorted(ranked, key=lambda each: each["label"])]
        label = ranked[0]["label"]
        assert found == {"index": index, "label": label, "probs": probs, "num_classes": 2}
    one = fleet.http.post("/classify", json={"input": TEXTS[0]}).json()
    ids = fleet.http.post("/classify", json={"input": [101, 2054, 1037, 8403, 2154, 999, 102]})
    assert one["data"] == ids.json()["data"]
    assert (one["model"], one["usage"]["prompt_tokens"]) == ("classifier", 7)


@pytest.mark.parametrize("route", ["/predict", "/tei/predict", "/models/classifier/predict"])
def test_predict_takes_a_text_a_pair_and_a_batch(fleet, expected, route):
    def predict(inputs, **options):
        return fleet.http.post(route, json={"inputs": inputs, **options}).json()

    single, pair = expected(TEXTS[0]), expected({"text": TEXTS[0], "text_pair": TEXTS[1]})
    assert predict(TEXTS[0]) == predict(TEXTS[:1]) == single
    assert predict(TEXTS[:2]) == pair
    assert predict([TEXTS[:2], TEXTS[:1]]) == [pair, single]
    assert predict(TEXTS[0], raw_scores=True) == expected(TEXTS[0], function_to_apply="none")
    assert 'Send a batch as [["a"]' in predict(TEXTS)["error"]


def test_a_long_text_is_refused_unless_it_may_be_cut(fleet, expected):
    refused = fleet.http.post("/classify", json={"input": ["Fine", LONG]})
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    assert "text 1 is over the limit of 512 tokens" in refused.text
    assert fleet.http.post("/predict", json={"inputs": LONG}).status_code == 413
    body = {"input": LONG, "truncate_prompt_tokens": 32}
    for side, label in (("right", "NEGATIVE"), ("left", "POSITIVE")):
        cut = fleet.http.post("/classify", json=body | {"truncation_side": side}).json()
        assert (cut["data"][0]["label"], cut["data"][0]["truncated"]) == (label, True)
        assert cut["usage"]["total_tokens"] == 32


def test_info_has_the_labels(fleet):
    info = fleet.http.get("/models/classifier/tei/info").json()
    assert info["model_type"]["classifier"]["id2label"] == {"0": "NEGATIVE", "1": "POSITIVE"}
    assert (info["max_input_length"], info["auto_truncate"]) == (512, False)
