"""Jobs to vLLM's sampling arguments, and outputs of vLLM's shape to deltas."""

from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import pytest

from deployments.backends.vllm.translate import FairPriorities, read_output, sampling_arguments
from deployments.engine.grammar import Grammar
from deployments.engine.interfaces import Job
from deployments.engine.reply import Reply
from deployments.errors import EngineFailure, InvalidRequest
from deployments.protocol.messages import Sampling, merge
from deployments.tokenization.hf import HfTokenizer
from tests.support.models import SMOL, fetch

VOCAB = 49152
EOS = 2


@pytest.fixture(scope="module")
def tokenizer():
    return HfTokenizer.load(fetch(SMOL))


def output(ids, logprobs=None, finish_reason=None, **fields):
    completion = SimpleNamespace(token_ids=ids, logprobs=logprobs, finish_reason=finish_reason)
    times = SimpleNamespace(scheduled_ts=10.0, first_token_ts=11.0, last_token_ts=14.0)
    defaults = {"prompt_logprobs": None, "num_cached_tokens": 0, "metrics": times}
    return SimpleNamespace(outputs=[completion], finished=bool(finish_reason), **defaults | fields)


def reply_to(tokenizer, max_tokens=99, grammar=None, **fields):
    job = Job([504, 3575], max_tokens, grammar=grammar, **fields)
    matcher = grammar and Grammar(tokenizer.grammar_vocabulary(VOCAB, [EOS]), grammar)
    return SimpleNamespace(read=partial(read_output, Reply(job, tokenizer, matcher)))


def test_every_sampling_field_reaches_vllm(tokenizer):
    sampling = Sampling(0.7, 40, 0.9, 0.05, 1.1, 0.2, 0.3, {5: -2.0}, seed=7)
    found = sampling_arguments(Job([1], 9, sampling, frozenset({EOS})), tokenizer, VOCAB)
    assert found.items() >= asdict(sampling).items()
    assert (found["max_tokens"], found["stop_token_ids"]) == (9, [EOS])


def test_values_that_vllm_would_misread(tokenizer):
    sampling = Sampling(temperature=1e-9, top_k=2**70, seed=-1)
    found = sampling_arguments(Job([1], 0, sampling), tokenizer, VOCAB)
    assert (found["temperature"], found["top_k"], found["max_tokens"]) == (0, VOCAB, 1)
    assert found["seed"] == 2**63 - 1
    assert found["stop_token_ids"] == []


def test_a_stop_string_across_tokens_ends_the_reply_and_drops_what_vllm_added(tokenizer):
    reply = reply_to(tokenizer, stop=["DEFGHIJ"])
    pieces = [tokenizer.encode(text) for text in ("ab", "DEF", "G", "HI")]
    assert [reply.read(output(ids)).text for ids in pieces] == ["ab", "", "", ""]
    last = reply.read(output(tokenizer.encode("J") + tokenizer.encode(" and more")))
    assert (last.text, last.finish_reason, len(last.token_ids)) == ("", "stop", 1)


def test_held_text_is_released_at_the_limit(tokenizer):
    ids = tokenizer.encode("ab DEF")
    delta = reply_to(tokenizer, len(ids), stop=["DEFG"]).read(output(ids, finish_reason="length"))
    assert (delta.text, delta.finish_reason) == ("ab DEF", "length")


def test_a_reply_resumes_inside_a_character(tokenizer):
    ids = tokenizer.encode("tea 🫖!")
    for cut in range(1, len(ids)):
        before = reply_to(tokenizer).read(output(ids[:cut]))
        resumed = reply_to(tokenizer, resume_ids=ids[:cut], eos_ids=frozenset({EOS}))
        whole = merge([before, resumed.read(output([*ids[cut:], EOS], finish_reason="stop"))])
        assert (whole.text, whole.finish_reason) == ("tea 🫖!", "stop")
        assert (whole.prompt_tokens, whole.completion_tokens) == (2, len(ids) + 1)


def test_a_complete_grammar_ends_the_reply_even_at_the_limit(tokenizer):
    ids = tokenizer.encode("yes")
    delta = reply_to(tokenizer, len(ids), 'start: "yes"').read(output(ids, finish_reason="length"))
    assert (delta.text, delta.finish_reason) == ("yes", "stop")


def test_a_grammar_ends_on_the_end_token_only_where_it_may(tokenizer):
    ids = [*tokenizer.encode("12"), EOS]
    assert reply_to(tokenizer, grammar="start: /[0-9]+/").read(output(ids)).finish_reason == "stop"
    with pytest.raises(InvalidRequest):
        reply_to(tokenizer, grammar="start: /[0-9]{5}/").read(output(ids))


def test_logprobs_list_the_likeliest_first_and_a_job_can_just_read_its_prompt(tokenizer):
    table = {3575: -9.0, 7: -2.0, 8: -1.0}
    entries = {token: SimpleNamespace(logprob=value) for token, value in table.items()}
    reply = reply_to(tokenizer, 0, logprobs=2, prompt_logprobs=True)
    delta = reply.read(output([7], [entries], "length", prompt_logprobs=[None, entries]))
    first, second = delta.prompt_logprobs
    assert (first.piece, first.logprob) == (b"The", None)
    assert (second.logprob, [other.token_id for other in second.top]) == (-9.0, [8, 7])
    assert (delta.token_ids, delta.logprobs, delta.finish_reason) == ((), (), "length")


def test_the_end_token_is_counted_but_has_no_logprob(tokenizer):
    entries = [{token: SimpleNamespace(logprob=-1.0)} for token in (504, EOS)]
    reply = reply_to(tokenizer, logprobs=0, eos_ids=frozenset({EOS}))
    delta = reply.read(output([504, EOS], entries, "stop"))
    assert (delta.token_ids, [entry.token_id for entry in delta.logprobs]) == ((504, EOS), [504])
    assert (delta.compute_s, delta.decode_s) == (4, 3)


def test_a_reply_that_vllm_gives_up_on_is_a_failure(tokenizer):
    with pytest.raises(EngineFailure, match="error"):
        reply_to(tokenizer).read(output([7], finish_reason="error"))


def test_min_tokens_and_stop_ids_reach_vllm_and_the_delta(tokenizer):
    fields = {"min_tokens": 5, "stop_ids": frozenset({30}), "resume_ids": [504, 504]}
    found = sampling_arguments(Job([1], 9, **fields), tokenizer, VOCAB)
    assert (found["min_tokens"], found["max_tokens"], found["stop_token_ids"]) == (3, 7, [30])
    delta = reply_to(tokenizer, **fields).read(output([504] * 3 + [30], finish_reason="stop"))
    assert (delta.text, delta.finish_reason, delta.stop_reason) == ("The" * 3, "stop", 30)


def test_lists_that_would_end_vllms_worker_are_refused(tokenizer):
    def arguments(biases, **fields):
        sampling = Sampling(logit_bias=dict.fromkeys(range(biases), 1.0))
        return sampling_arguments(Job([1], 9, sampling, **fields), tokenizer, VOCAB)

    assert len(arguments(1024, stop_ids=frozenset(range(200)))["logit_bias"]) == 1024
    with pytest.raises(InvalidRequest, match="at most 1024"):
        arguments(1025)
    with pytest.raises(InvalidRequest, match="min_tokens"):
        arguments(0, stop_ids=frozenset(range(200)), min_tokens=1)


def test_a_light_client_goes_before_the_backlog_of_a_flood_and_saves_up_no_credit():
    priorities = FairPriorities()
    flood = [priorities.assign("flood") for _ in range(100)]
    assert flood == sorted(set(flood))
    priorities.record_start(flood[50])
    assert [priorities.assign("light") for _ in range(2)] == flood[51:53]
