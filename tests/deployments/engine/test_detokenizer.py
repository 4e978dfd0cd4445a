import random

import pytest
from tokenizers import Tokenizer, decoders, models

from deployments.engine.detokenizer import Detokenizer
from deployments.tokenization.hf import HfTokenizer
from tests.support.models import SMOL, fetch


def stream(decode, tokens, stop=(), prompt=()):
    detokenizer, pieces = Detokenizer(decode, prompt, stop), []
    for token in tokens:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()]


def words(*pieces):
    return lambda ids: "".join(pieces[i] for i in ids), range(len(pieces))


def test_no_part_of_a_stop_string_is_sent():
    pieces = stream(*words("ABC", "DEF", "G", "HI", "J", "K"), stop=["DEFGHIJ"])
    assert pieces == ["ABC", "", "", "", "", ""]


def test_held_text_is_released_when_the_match_fails_or_the_reply_ends():
    assert stream(*words("DEF", "G", "x"), stop=["DEFGHIJ"]) == ["", "", "DEFGx", ""]
    assert stream(*words("aDEF", "G"), stop=["DEFGHIJ"]) == ["a", "", "DEFG"]


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_stop_strings_end_the_text_before_a_match(seed):
    rng = random.Random(seed)
    for _ in range(300):
        pieces = ["".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(6)]
        stop = ["".join(rng.choices("ab", k=rng.randint(3, 6))) for _ in range(2)]
        texts = ["".join(pieces[:count]) for count in range(1, 7)]
        seen = next((text for text in texts if any(each in text for each in stop)), texts[-1])
        end = min((seen.index(each) for each in stop if each in seen), default=len(seen))
        assert "".join(stream(*words(*pieces), stop=stop)) == seen[:end]


@pytest.fixture(scope="module")
def tokenizer():
    return HfTokenizer.load(fetch(SMOL))


def test_characters_that_span_tokens_arrive_whole(tokenizer):
    text = "naïve 👩‍👩‍👧 日本語のテキスト 𝔘 ok , fine ."
    tokens = tokenizer.encode(text)
    assert any("\ufffd" in tokenizer.decode([token]) for token in tokens)
    pieces = stream(tokenizer.decode, tokens, prompt=tokenizer.encode("絵文字🙂"))
    assert "".join(pieces) == text
    assert b"".join(map(tokenizer.piece, tokens)) == text.encode()


def test_any_tokens_stream_to_their_whole_decoding(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(300), k=12)  # control tokens and lone bytes among them
        assert "".join(stream(tokenizer.decode, tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_keeps_its_spaces_and_byte_fallback():
    pieces = ["▁Hello", "▁", "▁world", "<0xE2>", "<0x82>", "<0xAC>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    reply = [2, 1, 3, 4, 5, 3, 4, 5, 1, 2]
    assert "".join(stream(backend.decode, reply, prompt=[0, 3, 4, 5])) == " world €€  world"
