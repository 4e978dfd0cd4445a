"""Image requests on the engine: what is cached, shared, cut short, resumed and refused."""

import asyncio
import random
import threading
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from deployments.errors import EngineFailure, InvalidRequest, PromptTooLong
from deployments.protocol.messages import Conversation, Image
from deployments.sleep.suspension import suspension_of
from deployments.vision import reader
from deployments.vision.encoder import Encoder
from tests.support.fleet import wait_for
from tests.support.models import cpu_share
from tests.support.vision import assert_equal, greedy, message, picture, plain_inputs, plain_reply

ONE, TWO = picture(64, 40, 1), picture(64, 40, 2)
DIFFERENT = ["qwen3-vl", "qwen3.5", "gemma3"]  # in positions, in state, and in attention


def about(image, question="What is it?", system="Be brief.", **more):
    return greedy([message("system", system), message("user", image, question)], **more)


@pytest.fixture
def work(monkeypatch):
    """Counts decodings, encodings and their slices. `each_slice` runs on the engine's thread."""
    counts = SimpleNamespace(decoded=0, encoded=0, slices=0, each_slice=lambda: None)
    decode, encode = reader.decode, reader.ImageReader.encode

    def decoding(image):
        counts.decoded += 1
        return decode(image)

    def encoding(*args):
        counts.encoded += 1
        slices = encode(*args)
        try:
            while True:
                counts.slices += 1
                counts.each_slice()
                yield next(slices)
        except StopIteration as done:
            return done.value

    monkeypatch.setattr(reader, "decode", decoding)
    monkeypatch.setattr(reader.ImageReader, "encode", encoding)
    return counts


@pytest.fixture
def thin_slices(monkeypatch):
    monkeypatch.setattr(Encoder, "_pace", lambda *_: iter([None] * 10))


@pytest.fixture
def smol(saved, serving):
    with serving(saved("smolvlm")[0], max_images=3, max_input_tokens=600) as model:
        yield model


async def test_an_image_is_read_once_for_each_client(smol, work):
    first, *samples = await asyncio.gather(*map(smol.complete, about(ONE).samples(3)))
    assert all(each.logprobs == first.logprobs for each in samples)
    second = await smol.complete(about(ONE, "And its colour?"))
    assert second.cached_tokens > first.prompt_tokens - 20
    assert (await smol.complete(about(ONE, system="Another start."))).cached_tokens < 16
    assert (work.decoded, work.encoded) == (1, 1)

    smol.engine._scheduler.images.clear_cache()
    await smol.complete(about(ONE, "Is it in the prefix cache?"))
    assert (work.decoded, work.encoded) == (1, 1)

    other = await smol.complete(about(ONE, client="other"))
    assert (other.cached_tokens, other.logprobs) == (0, first.logprobs)
    assert (work.decoded, work.encoded) == (2, 2)


@pytest.mark.parametrize("name", ["smolvlm", *DIFFERENT])
async def test_two_images_never_share_an_entry(saved, serving, name):
    folder, whole, processor = saved(name)
    almost = ONE.copy()
    almost.paste((0, 0, 0), (60, 36, 64, 40))
    with serving(folder) as model:
        for images in [(ONE, TWO), (TWO, ONE), (ONE, almost), (almost, almost), (ONE, TWO)]:
            messages = [message("user", *images, "Which?")]
            inputs = plain_inputs(processor, messages)
            assert_equal(
                await model.complete(greedy(messages, 2)), inputs, plain_reply(whole, inputs, 2)
            )


@pytest.mark.parametrize("name", DIFFERENT)
async def test_a_crowd_in_little_memory_gets_the_replies_that_each_would_alone(
    saved, serving, monkeypatch, name
):
    """Steps are shorter than an image, nothing is cached, and sequences are preempted."""
    rng, images = random.Random(name), [picture(40 + 9 * n, 50, n) for n in range(4)]
    requests = [
        greedy(
            [message("user", "a " * rng.randrange(9), *rng.sample(images, rng.randint(0, 2)), "?")],
            40,
            client=rng.choice("ab"),
        )
        for _ in range(10)
    ]
    with serving(saved(name)[0], speculation=False, prefix_reuse=False) as model:
        alone = [await model.complete(each) for each in requests]
    monkeypatch.setattr(reader, "PREPARED_BYTES", 0)
    with serving(saved(name)[0], cpu_share(max_context=200, kv_tokens=260)) as model:
        scheduler = model.engine._scheduler
        scheduler.step_tokens = 24
        scheduler.images.set_limits(cache_bytes=0, held_tokens=100)
        together = await asyncio.gather(*map(model.complete, requests))
        assert scheduler.preempted
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]


@pytest.mark.parametrize("name", DIFFERENT)
async def test_a_reply_resumes_after_sleep(saved, serving, work, name):
    with serving(saved(name)[0]) as model:
        whole = await model.complete(request := about(ONE, max_tokens=12))
        suspension = suspension_of(model.loaded, cpu_share())
        await asyncio.to_thread(suspension.sleep)
        await asyncio.to_thread(suspension.wake)
        rest = await model.complete(replace(request, resume_ids=whole.token_ids[:5]))
    assert rest.logprobs == whole.logprobs[5:]
    assert (rest.cached_tokens, work.encoded) == (0, 2)


async def test_a_stream_gets_a_token_between_slices(smol, work, thin_slices):
    lengths, running = [], smol.engine._scheduler.running
    work.each_slice = lambda: lengths.extend(len(each.tokens) for each in running)
    async with aclosing(smol.generate(greedy([message("user", "Go on")], 1000))) as stream:
        await anext(stream)
        await smol.complete(about(ONE))
    assert len({*lengths}) == len(lengths) > 20


async def test_a_cancelled_request_stops_its_tower_unless_another_waits(smol, work, thin_slices):
    await smol.complete(about(TWO))
    whole, work.slices = work.slices, 0
    streams = [smol.generate(about(ONE)) for _ in range(2)]
    loop = asyncio.get_running_loop()

    def close_one():
        if streams and work.slices % 5 == 0:
            asyncio.run_coroutine_threadsafe(streams.pop(0).aclose(), loop).result()

    smol.engine._inbox.put((started := threading.Event()).wait)
    work.each_slice = close_one
    for stream in streams:
        await anext(stream)
    started.set()
    await asyncio.to_thread(wait_for, lambda: smol.engine.activity().aborted == 2)
    await smol.complete(greedy([message("user", "Text")]))
    assert (work.encoded, work.slices) == (2, 10)
    assert whole > 10


async def test_a_tower_that_fails_fails_only_its_request(smol, work):
    work.each_slice = lambda: 1 / (work.encoded - 1)
    text = smol.complete(greedy([message("user", "Text")], 50))
    failed, served = await asyncio.gather(smol.complete(about(ONE)), text, return_exceptions=True)
    assert isinstance(failed, EngineFailure)
    assert len(served.token_ids) == 50
    assert len((await smol.complete(about(ONE))).token_ids) == 6


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
async def test_truncation_drops_only_whole_images_that_were_answered(saved, serving, work, name):
    messages = [message("user", ONE), message("assistant", "Yes"), message("user", "And", TWO, "?")]
    with serving(saved(name)[0]) as model:
        ids = model.tokenize(Conversation(messages))
        inside = ids.index(model.tokenizer.control_tokens["<image>"]) + 2
        reply = await model.complete(greedy(messages, truncate_prompt_tokens=len(ids) - inside))
        with pytest.raises(InvalidRequest, match="cut off") as refused:
            await model.complete(greedy(messages, truncate_prompt_tokens=30))
    assert len(ids) / 2 < reply.prompt_tokens < len(ids) - inside - 20
    assert (work.encoded, refused.value.field) == (1, "user[1]")


async def test_refusals_come_before_any_encoding(smol, work):
    with pytest.raises(InvalidRequest, match="max_images") as many:
        await smol.complete(greedy([message("user", *[ONE] * 4)]))
    assert many.value.field == "user[3]"
    with pytest.raises(PromptTooLong, match="max_input_tokens"):
        await smol.complete(greedy([message("user", *[picture(70, 70)] * 3)]))
    assert not work.decoded

    turn = message("user", TWO, ONE)
    second = turn["content"][1]
    second["image"] = Image(second["image"].data[:-2000], "the second")
    with pytest.raises(InvalidRequest, match="truncated") as damaged:
        await anext(smol.generate(greedy([turn])))
    assert damaged.value.field == "the second"
    assert not work.encoded


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
async def test_text_that_looks_like_a_placeholder_stays_text(saved, serving, name):
    text = "<image><start_of_image><global-img> [1_0]"
    with serving(saved(name)[0]) as model:
        plain, token = [message("user", ONE, "?")], model.tokenizer.control_tokens["<image>"]
        hostile = [message("user", text, ONE, "<ima", "ge>")]
        ids = model.tokenize(Conversation(hostile))
        assert ids.count(token) == model.tokenize(Conversation(plain)).count(token)
        assert text in model.tokenizer.decode(ids)
        assert (await model.complete(greedy(hostile))).prompt_tokens == len(ids)
