"""The Triton kernels against torch, on seeded random batches."""

import pytest
import torch

from deployments.engine.interfaces import Chunk
from deployments.engine.sampler import Picks, Row, draw
from deployments.engine.sequence_input import Embedded, SequenceInput
from deployments.executors.quantization import Int8Linear
from deployments.executors.runner import PagedRunner
from deployments.protocol.messages import Sampling
from tests.gpu.device import DEVICE, ON_GPU, TOLERANCES
from tests.support.attention import OPTIONS, check_attention

pytest.importorskip("triton")
from deployments.executors.attention import triton as triton_attention
from deployments.executors.triton_runner import TritonRunner
from deployments.kernels.cuda.nucleus import search_nucleus

INTERPRETABLE = True
LENGTHS = [2100, 40, 333, 9] if ON_GPU else [150, 6]
CHUNK_SIZES = (1, 1, 1, 5, 70, 200) if ON_GPU else (1, 5, 70, 70)


def triton_runner(graph_rows=0):
    def make(forward):
        runner = TritonRunner(forward, 0, sum(LENGTHS), DEVICE, len(LENGTHS), max(LENGTHS))
        if graph_rows:
            runner.capture(graph_rows)
        return runner

    return make


def check(make_runner, options, dtype=torch.float32, **settings):
    settings |= {"chunk_sizes": CHUNK_SIZES, "device": DEVICE}
    check_attention(make_runner, LENGTHS, options, dtype, TOLERANCES[dtype], **settings)


# In the interpreter, 6 programs split the keys of decodes and leave those of prefills whole.
@pytest.mark.parametrize("programs", [1, 2400] if ON_GPU else [6])
@pytest.mark.parametrize("name", OPTIONS)
def test_attention_equals_sdpa(monkeypatch, name, programs):
    monkeypatch.setattr(triton_attention, "_wanted_programs", lambda device: programs)
    check(triton_runner(), OPTIONS[name])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_attention_in_padded_buckets(dtype):
    check(triton_runner(graph_rows=8), {"window": 100}, dtype)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 64), (2, 64), (2, 64)),
        ((7, 128), (1, 128), (1, 128)),
        ((2, 192), (1, 192), (1, 128)),
        ((2, 256), (1, 256), (1, 256)),
    ],
    ids=str,
)
def test_attention_over_other_heads(shapes):
    check(triton_runner(), {}, torch.float16, shapes=shapes)


def test_the_tokens_of_an_image_see_each_other():
    torch.manual_seed(0)
    states = torch.randn(3, 100, 2, 16, device=DEVICE)
    images = [
        Embedded([run], b"key", None, attends_both_ways=True)
        for run in (range(2, 72), range(75, 80))
    ]
    given = SequenceInput("", images, {b"key": states.new_zeros(1, 70, 1)})

    def forward(batch):
        return batch.attend(0, *states[:, batch.token_ids], window=30).flatten(1)

    step = [Chunk(0, 0, [99], 1), Chunk(1, 0, range(90), 90, given)]
    found = triton_runner()(forward).forward(step)
    expected = PagedRunner(forward, 0, 100, DEVICE, "plain").forward(step)
    torch.testing.assert_close(found, expected, atol=TOLERANCES[torch.float32], rtol=0)


@pytest.mark.skipif(not ON_GPU, reason="tests/deployments has the CPU's")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_plain_attention(name, dtype):
    check(lambda forward: PagedRunner(forward, 0, sum(LENGTHS), DEVICE), OPTIONS[name], dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 19, 70])
def test_int8_equals_its_expanded_weights(rows, dtype):
    torch.manual_seed(0)
    layer = Int8Linear(torch.randn(50, 160, device=DEVICE) / 32, None)
    x = torch.randn(rows, 160, device=DEVICE).to(dtype)
    layer.uses_triton = True
    expected = x.float() @ layer.weight.T
    torch.testing.assert_close(layer(x).float(), expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("width", [64, 151_936 if ON_GPU else 9_000])
def test_the_nucleus_is_the_least_set_that_has_the_mass(width):
    torch.manual_seed(0)
    spreads = torch.tensor([0.0, 0.1, 1, 3, 3, 10, 30])[:, None]
    logits = (spreads * torch.randn(7, width)).bfloat16().float()  # with ties, as a model's are
    weights = (logits - logits.amax(dim=1, keepdim=True)).exp()
    top_p = torch.tensor([0.5, 0.9, 1e-6, 0.5, 0.999, 0.95, 0.9])[:, None]
    needed = top_p * weights.sum(dim=1, keepdim=True)
    cutoffs = search_nucleus(weights.to(DEVICE), needed.to(DEVICE)).cpu()
    assert (weights == cutoffs).any(dim=1).all()
    kept, without_least = (
        weights.double().where(mask, 0).sum(dim=1, keepdim=True)
        for mask in (weights >= cutoffs, weights > cutoffs)
    )
    assert (kept >= needed * (1 - 1e-6)).all()
    assert (without_least < needed * (1 + 1e-6)).all()


def test_the_sampler_draws_with_the_kernel_what_it_draws_on_the_cpu():
    logits = 3 * torch.randn(12, 4001, generator=torch.Generator().manual_seed(0))
    logits[3, 7] = torch.nan
    settings = Sampling(top_p=0.9), Sampling(), Sampling(top_k=9, top_p=0.5), Sampling(2, top_p=0.3)
    rows = [Row(i, settings[i % 4], draw(0, i)) for i in range(12)]
    picks = Picks(logits.to(DEVICE, copy=True), rows, search_nucleus).read()
    assert picks == Picks(logits, rows).read()
