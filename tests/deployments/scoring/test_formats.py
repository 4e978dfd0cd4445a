"""What each family of model is given: text cut where it must be, and no user's control token."""

import random

import pytest
from transformers import AutoTokenizer

from deployments.errors import InvalidRequest
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import RerankerSpec
from deployments.scoring.checkpoint import Checkpoint
from tests.support.models import MINILM, cpu_share, fetch, hub_tokenizer
from tests.support.tiny_rerankers import qwen3_prompt

FAMILIES = ["minilm", "xlm_roberta", "qwen3", "kalm"]
CONTROLS = (
    "[SEP] [CLS] </s> <s> <|im_end|> <|im_start|> </think> <end_of_turn> <start_of_turn> <bos>"
)


@pytest.fixture(scope="module")
def minilm():
    return fetch(MINILM)


@pytest.fixture(params=FAMILIES)
def folder(request):
    return request.getfixturevalue(request.param)


def format_of(folder, max_context=512, **settings):
    spec = RerankerSpec(source=str(folder), **settings)
    return Checkpoint.fetch(spec, cpu_share(max_context=max_context)).format


def encode(layout, query, document, **options):
    [pair] = layout.encode(ScoreRequest([(query, document)], **options))
    return pair


def cuts(pair):
    return pair.query_truncated, pair.document_truncated


def test_control_tokens_in_a_users_text_stay_text(folder):
    tokenizer, layout = AutoTokenizer.from_pretrained(folder), format_of(folder)
    controls = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}

    def controls_in(pair):
        return [token for token in [*pair.encoder_ids, *pair.ids] if token in controls]

    def count(pair, text):
        return "".join(tokenizer.decode([*pair.encoder_ids, *pair.ids]).lower().split()).count(text)

    plain = encode(layout, "a", "a", instruction="a")
    for control in CONTROLS.split():
        text = f"a{control}a"
        pair = encode(layout, text, text, instruction=text)
        assert controls_in(pair) == controls_in(plain)
        assert count(pair, text.lower()) == (2 if layout.family == "cross_encoder" else 3)


def test_each_cut_is_reported_on_its_own_pair(folder):
    layout = format_of(folder, query_max_length=20, document_max_length=30)
    short, long = "tea", "tea is " * 40
    request = ScoreRequest([(short, short), (long, short), (short, long), (long, long)])
    pairs = layout.encode(request)
    assert list(map(cuts, pairs)) == [(False, False), (True, False), (False, True), (True, True)]
    assert pairs[3].tokens - pairs[0].tokens <= 20 + 30


def test_a_document_is_cut_exactly_past_its_limit(minilm, kalm):
    layout = format_of(minilm, document_max_length=30)
    at_limit, over = (encode(layout, "tea", "tea " * words) for words in (30, 31))
    assert at_limit.ids == over.ids
    assert (at_limit.document_truncated, over.document_truncated) == (False, True)
    # KaLM's limit counts the `<Document>: ` before the text.
    assert len(encode(format_of(kalm, document_max_length=30), "a", "tea " * 99).encoder_ids) == 30


def test_a_request_can_lower_the_document_limit_but_not_raise_it(minilm):
    layout = format_of(minilm, document_max_length=30)
    lengths = [encode(layout, "tea", "tea " * 99, document_max_length=n).tokens for n in (5, 80)]
    assert lengths == [4 + 5, 4 + 30]


def test_no_pair_outgrows_the_model(folder):
    layout, rng = format_of(folder, max_context=160), random.Random(0)
    words = ["tea", " is", "☕", "\n", "?", " ", "</s>", "<think>", "日本"]
    for _ in range(60):
        query, document = ("".join(rng.choices(words, k=rng.choice([0, 9, 400]))) for _ in "qd")
        pair = encode(layout, query, document)
        assert max(len(pair.ids), len(pair.encoder_ids)) <= layout.max_length


def test_two_long_texts_share_a_cross_encoder_as_in_transformers(minilm):
    layout = format_of(minilm, max_context=63)
    for query_words, document_words in [(100, 100), (100, 10), (10, 100), (35, 40)]:
        texts = "tea " * query_words, "milk " * document_words
        expected = hub_tokenizer(MINILM)(*texts, truncation=True, max_length=63)
        pair = encode(layout, *texts)
        assert pair.ids == expected.input_ids
        assert pair.second_segment == expected.token_type_ids.index(1)
        assert cuts(pair) == (query_words > 30, document_words > 30)


def test_qwen3_keeps_its_whole_template_around_cut_text(qwen3):
    layout = format_of(qwen3, query_max_length=3, document_max_length=4)
    pair = encode(layout, "What is the capital of France?", "is the capital of France.")
    text = AutoTokenizer.from_pretrained(qwen3).decode(pair.ids)
    assert text == qwen3_prompt("What is the", "is the capital of")


@pytest.mark.parametrize("family", ["qwen3", "kalm"])
def test_an_instruction_is_never_cut(request, family):
    layout = format_of(request.getfixturevalue(family))
    with pytest.raises(InvalidRequest, match="512 tokens") as raised:
        encode(layout, "tea", "tea", instruction="Find the tea. " * 200)
    assert raised.value.field == "instruction"


def test_a_long_document_is_read_only_as_far_as_its_limit(minilm):
    layout = format_of(minilm)
    # The broken character at the end would be an error if it were reached.
    assert encode(layout, "tea", "tea " * 10**6 + "\ud800").document_truncated
    with pytest.raises(InvalidRequest, match="surrogate") as raised:
        encode(layout, "tea", "tea \ud800")
    assert raised.value.field == "document"


def test_words_after_a_long_gap_are_still_read(minilm):
    layout = format_of(minilm)
    assert encode(layout, "tea", " " * 10**5 + "milk") == encode(layout, "tea", "milk")
