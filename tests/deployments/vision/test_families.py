"""Each family that sees equals plain transformers in float32, on both executors."""

import asyncio
from functools import cache

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from deployments.protocol.messages import Conversation, GenerateRequest
from tests.support.models import cpu_share, fetch
from tests.support.vision import SEEING, SMOLVLM, message, picture, plain_inputs, plain_reply

TOKENS = 6
FIRST = [message("user", picture(70, 41), "What is this, and", picture(30, 90, 1), " this?")]
LATER = [*FIRST, message("assistant", "Noise."), message("user", "And this?", picture(64, 64, 2))]
OTHER = [
    message("user", "A longer start, so that a chunk ends elsewhere. " * 6, picture(50, 50, 3))
]
TEXT = [message("user", "No image")]
ODD = [message("user", picture(1, 1), picture(3, 2), picture(399, 9), picture(9, 300))]
CONVERSATIONS = [FIRST, LATER, OTHER, TEXT, ODD]


def greedy(messages, max_tokens=TOKENS, **more):
    options = {"max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True} | more
    return GenerateRequest(Conversation(messages), {"temperature": 0}, **options)


def assert_equal(reply, inputs, expected):
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    assert list(reply.token_ids) == expected[0]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected[1], abs=3e-4)


@pytest.fixture(scope="module")
def reference(saved):
    @cache
    def replies(name):
        _, model, processor = saved(name)
        inputs = [plain_inputs(processor, each) for each in CONVERSATIONS]
        return [(each, plain_reply(model, each, TOKENS)) for each in inputs]

    return replies


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("name", SEEING)
async def test_conversations_in_a_batch_equal_transformers(
    saved, serving, reference, name, kernels
):
    with serving(saved(name)[0], cpu_share(max_context=1024, kernels=kernels)) as model:
        info = model.loaded.info
        assert info.vision, info.vision_reason
        assert info.kernels_reason is None or kernels == "plain"
        replies = [await model.complete(greedy(FIRST))]
        replies += await asyncio.gather(*(model.complete(greedy(c)) for c in CONVERSATIONS[1:]))
        for messages, reply, (inputs, own) in zip(
            CONVERSATIONS, replies, reference(name), strict=True
        ):
            assert model.tokenize(Conversation(messages)) == inputs["input_ids"][0].tolist()
            assert_equal(reply, inputs, own)
        assert replies[1].cached_tokens > replies[0].prompt_tokens - 20

        thin = [message("user", picture(5000, 1), picture(1, 5000), picture(2, 1500))]
        assert len((await model.complete(greedy(thin))).token_ids) == TOKENS


@pytest.mark.slow
async def test_smolvlm_equals_transformers(serving):
    folder = fetch(SMOLVLM)
    red, blue = (PIL.Image.new("RGB", (900, 200), colour) for colour in ("red", "blue"))
    messages = [
        message("user", red, "What colour is this?"),
        message("assistant", "Red."),
        message("user", "And this one?", blue),
    ]
    inputs = plain_inputs(AutoProcessor.from_pretrained(folder), messages)
    whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = plain_reply(whole, inputs, 2)
    del whole
    with serving(folder, cpu_share(max_context=1024)) as model:
        reply = await model.complete(greedy(messages, 2))
    assert "blue" in reply.text.lower()
    assert_equal(reply, inputs, expected)
