"""Torch in place of the Triton kernels, so that the logic around them runs quickly on a CPU."""

import torch

from deployments.engine.distribution import sort_nucleus
from deployments.executors import device_check, torch_layers


def stand_in_attention(
    query, keys, values, out, spans, tables, span_tokens, _programs, scale, window, causal, **others
):
    """It reads the same spans and cell tables."""
    assert all(each is None for each in others.values())
    out.fill_(torch.nan)
    group, window = query.shape[1] // keys.shape[1], window or 1 << 30
    for row, count, table, start, horizon in (each for each in spans.tolist() if each[1]):
        assert count <= span_tokens
        own, other = (
            torch.arange(start, start + count)[:, None],
            torch.arange(max(start + count, horizon)),
        )
        cells = tables.flatten()[table * tables.shape[1] + other].long()
        is_seen = ((other <= own) | (other < horizon)) & (own - other < window)
        is_seen &= (other - own < window) | causal
        key, value = (x[cells].repeat_interleave(group, 1) for x in (keys, values))
        scores = torch.einsum("qhd,lhd->hql", query[row : row + count], key)
        scores = scores.where(is_seen, -torch.inf) * (scale or query.shape[2] ** -0.5)
        out[row : row + count] = torch.einsum("hql,lhd->qhd", scores.softmax(-1), value)
    assert out.isfinite().all()


def use_stand_ins(monkeypatch):
    """For the check at load too. Of the fused kernels, only the activation is given out."""
    kernels = {"activation": (torch_layers.TorchMlp, torch_layers.gated)}
    monkeypatch.setattr("deployments.executors.fusion.KERNELS", kernels)
    attention = "deployments.executors.attention.triton.paged_attention"
    monkeypatch.setattr(attention, stand_in_attention)
    nucleus = "deployments.kernels.cuda.nucleus.search_nucleus"
    monkeypatch.setattr(nucleus, lambda *given: sort_nucleus(*given))
    monkeypatch.setattr(device_check.gc, "collect", lambda: 0)  # it is slow
