"""Seeded batches of prefills, drafts and decodes, and the attention that they should get."""

import random

import torch
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.interfaces import Chunk

OPTIONS = {
    "causal": {},
    "window": {"window": 9},
    "chunked": {"chunk": 16, "scale": 0.3},
    "softcap": {"softcap": 1.5, "window": 50},
    "sinks": {"sinks": torch.tensor([-2.0, 0.0, 1.0, 3.0, 5.0, 0.5]), "window": 20},
}


def expected_attention(query, key, value, scale=None, window=0, chunk=0, softcap=0, sinks=None):
    """One whole sequence, in float32: SDPA, or for caps and sinks transformers' eager formula."""
    own, other = torch.arange(len(query))[:, None], torch.arange(len(query))
    visible = (other <= own) & (own - other < (window or len(query)))
    if chunk:
        visible &= own // chunk == other // chunk
    query, key, value = (x.transpose(0, 1).float() for x in (query, key, value))
    if not softcap and sinks is None:
        out = scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
        return out.transpose(0, 1)
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(own), 1)], -1)
    return (scores.softmax(-1)[..., : len(own)] @ value).transpose(0, 1)


def check_attention(
    make_runner,
    lengths,
    options,
    dtype=torch.float32,
    tolerance=1e-5,
    shapes=((6, 24), (2, 24), (2, 24)),
    chunk_sizes=(1, 1, 1, 5, 70),
    device="cpu",
):
    """`make_runner(forward)` runs a model that is one attention layer. A token id is a row of the
    random queries, keys and values, whose (heads, size) are `shapes`."""
    torch.manual_seed(0)
    rng = random.Random(0)
    states = [torch.randn(sum(lengths), *shape).to(dtype) for shape in shapes]
    texts = [each.tolist() for each in torch.arange(sum(lengths)).split(lengths)]
    expected = torch.cat([expected_attention(*(x[t] for x in states), **options) for t in texts])
    states = [x.to(device) for x in states]
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}

    def forward(batch):
        out = batch.attend(0, *(x[batch.token_ids] for x in states), **options)
        return out.flatten(1)[batch.logit_rows]

    runner, done = make_runner(forward), [0] * len(texts)
    while steps := [
        (slot, start, text[start : start + rng.choice(chunk_sizes)])
        for slot, (text, start) in enumerate(zip(texts, done, strict=True))
        if start < len(text)
    ]:
        out = runner.forward([Chunk(*step, len(step[2])) for step in steps]).cpu()
        rows = [token for *_, tokens in steps for token in tokens]
        torch.testing.assert_close(out, expected[rows].flatten(1), atol=tolerance, rtol=0)
        for slot, start, tokens in steps:
            done[slot] = start + len(tokens)
    return runner
