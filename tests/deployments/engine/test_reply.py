"""The rule for when a reply ends, which every engine shares."""

import pytest

from deployments.engine.interfaces import Job
from deployments.engine.reply import Reply
from deployments.protocol.messages import merge
from tests.support.byte_tokenizer import ByteTokenizer

EOS, DOT = frozenset({256}), frozenset({ord(".")})
CASES = [
    ({}, "ab.cd", "length", None),
    ({"eos_ids": EOS}, "ab.c", "stop", None),
    ({"eos_ids": EOS, "shown_ids": EOS}, "ab.c", "stop", None),
    ({"shown_ids": EOS}, "ab.c<eos>d", "length", None),
    ({"shown_ids": EOS, "stop": ["<eos>"]}, "ab.c", "stop", "<eos>"),
    ({"stop_ids": DOT}, "ab", "stop", 46),
    ({"stop_ids": DOT, "include_stop_text": True}, "ab.", "stop", 46),
    ({"stop": ["x", "b."]}, "a", "stop", "b."),
    ({"stop": ["b."], "include_stop_text": True}, "ab.", "stop", "b."),
    ({"stop": ["b", "c"], "min_tokens": 2}, "ab.", "stop", "c"),
    ({"stop": ["b."], "min_tokens": 2}, "a", "stop", "b."),
    ({"stop": ["ab.x", "b"], "min_tokens": 2}, "ab.cd", "length", None),
]


@pytest.mark.parametrize(("fields", "text", "finish_reason", "stop_reason"), CASES)
def test_a_reply_ends_alike_wherever_it_is_resumed(fields, text, finish_reason, stop_reason):
    tokens = [*b"ab.c", 256, *b"defg"]
    for cut in range(len(tokens)):
        head = Reply(Job(b">", 6, **fields), ByteTokenizer(), None)
        for token in tokens[:cut]:
            head.push(token)
        if head.finish_reason:
            break
        tail = Reply(Job(b">", 6, resume_ids=tokens[:cut], **fields), ByteTokenizer(), None)
        for token in tokens[cut:]:
            tail.push(token)
        whole = merge([head.take_delta(0, 0, 0), tail.take_delta(0, 0, 0)])
        assert (whole.text, whole.finish_reason) == (text, finish_reason)
        assert whole.stop_reason == stop_reason
        assert list(whole.token_ids) == tokens[: whole.completion_tokens]
