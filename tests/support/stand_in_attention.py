"""Torch in place of the Triton kernel, which reads the same spans and cell tables."""

import torch


def stand_in_attention(query, keys, values, spans, tables, span_tokens, _programs, **options):
    assert options.pop("scale") in (None, query.shape[2] ** -0.5) and not any(options.values())
    out = torch.full_like(query, torch.nan)
    for row, count, table, start in spans.tolist():
        assert count <= span_tokens
        for offset in range(count):
            cells = tables[table, : start + offset + 1].long()
            scores = torch.einsum("hd,lhd->hl", query[row + offset], keys[cells])
            weights = (scores * query.shape[2] ** -0.5).softmax(-1)
            out[row + offset] = torch.einsum("hl,lhd->hd", weights, values[cells])
    assert out.isfinite().all()
    return out
