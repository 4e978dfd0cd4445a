"""The shared attention on random tensors, on every path, and on a GPU where there is one."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from deployments.engine.interfaces import Chunk
from deployments.torch_runtime import paged_kv
from deployments.torch_runtime.paged_kv import Batch, KvPool

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def plain_attention(query, key, value, window):
    age = torch.arange(len(query))[:, None] - torch.arange(len(query))
    visible = (age >= 0) & (age < (window or len(query)))
    heads_first = (x.transpose(0, 1).float() for x in (query, key, value))
    return scaled_dot_product_attention(*heads_first, visible, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(
    ("path", "device", "dtype", "tolerance"),
    [
        ("kernel", "cpu", torch.float32, 1e-5),
        ("torch", "cpu", torch.float32, 1e-5),
        ("torch", "cpu", torch.bfloat16, 3e-2),
        pytest.param("torch", "cuda", torch.float32, 1e-4, marks=needs_gpu),
        pytest.param("torch", "cuda", torch.bfloat16, 3e-2, marks=needs_gpu),
    ],
)
def test_mixed_steps_equal_plain_attention(monkeypatch, path, device, dtype, tolerance, window):
    if path == "torch":
        monkeypatch.setattr(paged_kv, "load_kernels", lambda: None)
    torch.manual_seed(0)
    rng, pool = random.Random(0), KvPool(2000)
    texts = [
        [torch.randn(n, heads, 24).to(dtype) for heads in (6, 2, 2)] for n in (900, 40, 120, 9)
    ]
    expected = [plain_attention(*text, window) for text in texts]
    done = [0] * len(texts)
    while chunks := [
        Chunk(slot, start, [0] * min(rng.choice([1, 1, 1, 5, 70]), len(text[0]) - start), 0)
        for slot, (text, start) in enumerate(zip(texts, done, strict=True))
        if start < len(text[0])
    ]:
        spans = {c.slot: slice(c.start, c.start + len(c.tokens)) for c in chunks}
        flat = [torch.cat([texts[s][i][span] for s, span in spans.items()]) for i in range(3)]
        batch = Batch(pool, chunks, torch.device(device))
        out = batch.attend(0, *(x.to(device) for x in flat), window=window).float().cpu()
        wanted = torch.cat([expected[slot][span] for slot, span in spans.items()])
        torch.testing.assert_close(out, wanted, atol=tolerance, rtol=0)
        for slot, span in spans.items():
            done[slot] = span.stop


def test_a_fork_shares_cells_until_both_sides_let_go():
    pool = KvPool(20)
    pool.write([Chunk(0, 0, [0] * 12, 0)])
    pool.fork(0, 1, 10)
    pool.write([Chunk(1, 10, [0] * 8, 0)])
    used = [pool.used_tokens]
    for slot in (0, 1):
        pool.truncate(slot, 0)
        used.append(pool.used_tokens)
    assert used == [20, 18, 0]
