"""Images on a real fleet: across the loss of a replica, and on real vLLM."""

import os
import signal
from functools import partial
from pathlib import Path

import openai
import pytest

from tests.support.fleet import running_fleet
from tests.support.pictures import data_url, plain, saved
from tests.support.vision import SMOLVLM, message, picture, plain_inputs, plain_reply, save_seeing

pytestmark = pytest.mark.slow

VLLM_PYTHON = Path(__file__).parents[3] / ".venv-vllm" / "bin" / "python"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its folder, and transformers' model and processor."""
    folder = tmp_path_factory.mktemp("seeing") / "model"
    whole, processor = save_seeing(folder, "idefics3", head_dim=32)
    processor.save_pretrained(folder)
    return folder, whole, processor


@pytest.fixture(scope="module")
def fleet(tiny):
    if not (VLLM_PYTHON.parents[1] / "stamp").exists():
        pytest.fail("These tests need real vLLM. Run tests/support/install_vllm.sh", pytrace=False)
    real = {"kind": "chat", "source": SMOLVLM, "backend": "transformers"}
    on_vllm = {"kind": "chat", "source": str(tiny[0]), "backend": "vllm"}
    models = {
        "eyes": real | {"dtype": "bfloat16", "max_context": 1024},
        "on-vllm": on_vllm | {"replicas": {"max": 1}, "engine_args": {"enforce_eager": True}},
    }
    with running_fleet(models, python=str(VLLM_PYTHON)) as running:
        yield running


def ask(fleet, model, *parts, **options):
    """Of texts and files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    messages = [{"role": "user", "content": content}]
    return fleet.openai.chat.completions.create(
        model=model, messages=messages, temperature=0, extra_body={"ignore_eos": True}, **options
    )


def test_a_stream_with_an_image_survives_its_replica(fleet):
    question = "eyes", plain("green", (400, 80)), "Describe the colour of this picture."
    assert fleet.http.get("/health").json()["models"]["eyes"]["vision"] is True
    undisturbed = ask(fleet, *question, max_tokens=150).choices[0].message.content
    assert "green" in undisturbed.lower()
    pids, text = fleet.pids("eyes"), ""
    for chunk in ask(fleet, *question, max_tokens=150, stream=True):
        text += chunk.choices[0].delta.content or ""
        while pids and len(text) > 10:
            os.kill(pids.pop(), signal.SIGKILL)
    assert text == undisturbed
    assert fleet.load("eyes")["resumes"] == 1


def test_vllm_reads_images_as_transformers_does(fleet, tiny):
    _, whole, processor = tiny
    see = partial(ask, fleet, "on-vllm")
    one, two = picture(70, 41), picture(70, 41, 1)
    assert fleet.http.get("/health").json()["models"]["on-vllm"]["vision"] is True
    for images in [(one, two), (two, one), (two, two)]:
        inputs = plain_inputs(processor, [message("user", *images, "Which?")])
        reply = see(*map(saved, images), "Which?", max_tokens=6, logprobs=True)
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        logprobs = [each.logprob for each in reply.choices[0].logprobs.content]
        assert logprobs == pytest.approx(plain_reply(whole, inputs)[1], abs=2e-3)
    assert see(plain(size=(1, 1)), plain(size=(5000, 1)), "<image>", max_tokens=1).usage
    with pytest.raises(openai.BadRequestError, match=r"content.1.*truncated"):
        see("Cut", saved(one)[:-2000], stream=True)
