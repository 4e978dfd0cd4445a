import random
from collections import Counter

import pytest
import torch
from transformers import generation

from deployments.engine.sampler import draw, penalise, sample
from deployments.protocol import Sampling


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
    tokens = sample(logits.expand(len(settings), -1), settings, draws)
    for index, each in enumerate(choices):
        counts = torch.tensor(tokens[index * points : (index + 1) * points]).bincount(minlength=600)
        expected = plain_probabilities(logits, each) * points
        assert (counts - expected).abs().max() < 1.05
        assert not counts[expected == 0].any()


def test_the_extreme_draws_pick_allowed_tokens():
    logits = torch.tensor([[-torch.inf, 0.0, 0.3, -torch.inf]] * 2)
    assert sample(logits, [Sampling()] * 2, [0.0, 1 - 2**-24]) == [1, 2]


def test_a_broken_row_is_flagged_and_spares_the_others():
    logits = torch.tensor([[0.0, torch.nan, 1.0], [0.0, 90.0, 1.0], [3.0, 0.0, 1.0]])
    settings = [Sampling(top_p=0.9), Sampling(top_p=0.9), Sampling(temperature=0)]
    assert sample(logits, settings, [0.5] * 3) == [-1, 1, 0]


def test_penalties_and_bias():
    settings = Sampling(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 1, 3: 7}
    )
    logits = torch.tensor([4.0, -4.0, 4.0, 4.0])
    penalise(logits, settings, [0, 1, 2, 2], prompt_length=2)
    assert logits.tolist() == [2, -8, 2 - 0.5 - 0.5 + 1, 11]


def test_draws_are_spread_evenly_over_positions_and_seeds():
    tenths = Counter(int(10 * draw(seed, at)) for seed in range(50) for at in range(100))
    assert all(420 < tenths[tenth] < 580 for tenth in range(10))
