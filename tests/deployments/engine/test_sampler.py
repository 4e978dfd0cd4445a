import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import generation

from deployments.engine.distribution import select_nucleus, sort_nucleus
from deployments.engine.interfaces import Job
from deployments.engine.penalties import Penalties
from deployments.engine.sampler import Picks, Row, draw
from deployments.protocol.messages import Sampling


def tokens_of(logits, settings, draws):
    rows = [Row(i, *each) for i, each in enumerate(zip(settings, draws, strict=True))]
    return [pick.token for pick in Picks(logits.clone(), rows).read()]


def adjustment(settings, prompt, reply, draft=()):
    penalties = Penalties(Job(prompt, 99, settings), np.empty(0, np.int64))
    return penalties.at([*prompt, *reply], list(draft))


def plain_probabilities(logits, settings):
    steps = [generation.TemperatureLogitsWarper(settings.temperature)]
    if settings.top_k:
        steps.append(generation.TopKLogitsWarper(settings.top_k))
    steps += [
        generation.TopPLogitsWarper(settings.top_p),
        generation.MinPLogitsWarper(settings.min_p),
    ]
    return generation.LogitsProcessorList(steps)(None, logits[None].clone())[0].softmax(-1)


@pytest.mark.parametrize("seed", range(8))
def test_each_row_follows_the_distribution_that_transformers_gives(seed):
    rng = random.Random(seed)
    logits = torch.randn(600, generator=torch.Generator().manual_seed(seed)) * rng.choice([0.5, 3])
    choices = [
        Sampling(
            temperature=rng.choice([0.3, 1.0, 1.7]),
            top_k=rng.choice([0, 1, 7, 300, 5000]),
            top_p=rng.choice([0.2, 0.9, 1.0]),
            min_p=rng.choice([0.0, 0.0, 0.1]),
        )
        for _ in range(4)
    ]
    points = 1000  # evenly spaced draws, so each count is exact to within one
    settings = [each for each in choices for _ in range(points)]
    draws = [(i + 0.5) / points for i in range(points)] * len(choices)
    tokens = tokens_of(logits.expand(len(settings), -1), settings, draws)
    for index, each in enumerate(choices):
        counts = torch.tensor(tokens[index * points : (index + 1) * points]).bincount(minlength=600)
        expected = plain_probabilities(logits, each) * points
        assert (counts - expected).abs().max() < 1.05
        assert not counts[expected == 0].any()


def test_the_extreme_draws_pick_allowed_tokens():
    logits = torch.tensor([[-torch.inf, 0.0, 0.3, -torch.inf]] * 2)
    assert tokens_of(logits, [Sampling()] * 2, [0.0, 1 - 2**-24]) == [1, 2]


def test_a_broken_row_is_flagged_and_spares_the_others():
    logits = torch.tensor([[0.0, torch.nan, 1.0], [0.0, 90.0, 1.0], [3.0, 0.0, 1.0]])
    settings = [Sampling(top_p=0.9), Sampling(top_p=0.9), Sampling(temperature=0)]
    assert tokens_of(logits, settings, [0.5] * 3) == [-1, 1, 0]


def test_penalties_and_bias():
    settings = Sampling(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 1, 3: 7}
    )
    settings = replace(settings, temperature=0)
    logits = torch.tensor([[4.0, -4.0, 4.0, 4.0]] * 3)
    written, drafted = adjustment(settings, [0, 1], [2, 2]), adjustment(settings, [0, 1], [2], [2])
    Picks(logits, [Row(0, settings, 0, written), Row(1), Row(2, settings, 0, drafted)])
    penalised = [2, -8, 2 - 0.5 - 0.5 + 1, 11]
    assert logits.tolist() == [penalised, [4, -4, 4, 4], penalised]


def test_draws_are_spread_evenly_over_positions_and_seeds():
    tenths = Counter(int(10 * draw(seed, at)) for seed in range(50) for at in range(100))
    assert all(420 < tenths[tenth] < 580 for tenth in range(10))


def mixed_rows(vocab):
    """Every feature of the sampler, in one step that also has a row which nobody wants."""
    penalised = Sampling(0.8, repetition_penalty=1.3, presence_penalty=1, logit_bias={5: 2})
    odd_tokens = b"\xaa" * -(-vocab // 8)
    return [
        Row(0, top=3),
        Row(1, Sampling(top_p=0.9), 0.3, mask=odd_tokens, top=0),
        Row(3, Sampling(0.7, top_k=40, top_p=0.8, min_p=0.01), 0.9),
        Row(4, penalised, 0.5, adjustment(penalised, [1, 2], [3, 3]), top=1),
        Row(5, known=7, top=2),
        Row(6, Sampling(0.2, top_p=0.5), 0.7),
    ]


@pytest.mark.parametrize("vocab", [101, 20_001, 20_480])
def test_a_row_gets_in_a_batch_what_it_gets_alone_and_logprobs_are_the_models_own(vocab):
    logits = 3 * torch.randn(7, vocab, generator=torch.Generator().manual_seed(0))
    rows = mixed_rows(vocab)
    picks = Picks(logits.clone(), rows).read()
    assert picks == [Picks(logits.clone(), [row]).read()[0] for row in rows]
    assert (picks[0].token, picks[1].token % 2, picks[4].token) == (logits[0].argmax(), 1, 7)
    for row, pick in zip(rows, picks, strict=True):
        if row.top is not None:
            logprobs = logits[row.index].log_softmax(-1)
            values, ids = logprobs.topk(row.top)
            assert pick.logprob == logprobs[pick.token]
            assert pick.top == list(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_large_vocabulary_is_cut_where_transformers_cuts_it(on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu, raising=False)  # False: a GPU's route
    logits = 4 * torch.randn(20_001, generator=torch.Generator().manual_seed(1))
    for each in (Sampling(top_k=50), Sampling(0.5, top_p=0.9), Sampling(top_p=0.95)):
        cdf = plain_probabilities(logits, each).cumsum(-1)
        draws = torch.linspace(0.01, 0.99, 40)
        expected = torch.searchsorted(cdf, draws, right=True).tolist()
        assert tokens_of(logits.expand(40, -1), [each] * 40, draws.tolist()) == expected


@pytest.mark.parametrize("scale", [0, 0.3, 4, 40])
def test_selection_finds_the_nucleus_that_sorting_finds(scale):
    logits = scale * torch.randn(30, 3000, generator=torch.Generator().manual_seed(2))
    weights = (logits.round(decimals=2) - logits.amax(1, keepdim=True)).exp().clamp(max=1)
    needed = torch.linspace(0, 0.999, 30)[:, None] * weights.sum(1, keepdim=True)
    assert select_nucleus(weights, needed).equal(sort_nucleus(weights, needed))


def test_a_step_on_a_device_has_one_upload_no_full_sort_and_reads_nothing_until_its_result():
    """Tensors on the meta device have no values, so any read of one raises."""
    uploads, sorted_widths = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            from_host = any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in args)
            if from_host and result.is_meta:
                uploads.append(operation)
            if operation.overloadpacket.__name__ in ("sort", "topk"):
                sorted_widths.append(result[0].shape[-1])
            return result

    with Watch():
        picks = Picks(torch.empty(7, 1001, device="meta"), mixed_rows(1001))
        assert picks.tokens().shape == (6,)
    assert (len(uploads), max(sorted_widths)) == (1, 40)  # a top_k of 40
