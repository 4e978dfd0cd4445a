import random

import pytest
import torch

from deployments.engine.interfaces import Chunk
from deployments.executors.kv_pool import KvPool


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


def test_random_writes_and_forks_never_overwrite_a_live_cell():
    rng, pool, memory = random.Random(0), KvPool(400), {}
    texts = {slot: [] for slot in range(5)}
    for turn in range(600):
        slot, other = rng.sample(list(texts), 2)
        if rng.random() < 0.3:
            pool.truncate(slot, 0)
            texts[slot] = texts[other][: rng.randint(0, len(texts[other]))]
            pool.fork(other, slot, len(texts[slot]))
        else:
            start = rng.randint(0, min(60, len(texts[slot])))
            tokens = [(turn, i) for i in range(rng.randint(1, 20))]
            (cells,) = pool.write([Chunk(slot, start, tokens, 0)])
            memory.update(zip(cells[start:], tokens, strict=True))
            texts[slot] = texts[slot][:start] + tokens
        assert {slot: [memory[cell] for cell in pool.cells(slot)] for slot in texts} == texts
        assert pool.used_tokens == len({token for text in texts.values() for token in text})


def test_touched_cells_are_reused_before_fresh_ones():
    pool = KvPool(1000)
    for slot in range(50):
        (cells,) = pool.write([Chunk(slot, 0, [0] * 10, 0)])
        assert cells.tolist() == list(range(10))
        pool.truncate(slot, 0)


def test_a_full_pool_refuses_the_step_and_release_empties_it():
    pool = KvPool(8)
    pool.write([Chunk(0, 0, [0] * 6, 0)])
    pool.layer(0, torch.empty(0, 2, 4), torch.empty(0, 2, 4))
    with pytest.raises(MemoryError):
        pool.write([Chunk(1, 0, [0] * 3, 0)])
    assert (pool.used_tokens, pool.nbytes) == (6, 512)
    pool.release()
    assert (pool.used_tokens, pool.nbytes, len(pool.cells(0))) == (0, 0, 0)
