"""No image is dropped, whichever message it is in and whatever the template does with it."""

import json
import shutil

import pytest

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Conversation
from deployments.text.probe import SAMPLE_CALL, SAMPLE_TOOL
from tests.support.reply_formats import published, template_of
from tests.support.vision import TEMPLATE, greedy, message, picture

DOT = picture(1, 1)
EVERYWHERE = TEMPLATE.replace("PLACEHOLDER", "'<image>'")
ONLY_USERS = TEMPLATE.replace("PLACEHOLDER", "('<image>' if m.role == 'user' else '')")
IGNORES = TEMPLATE.replace("PLACEHOLDER", "''")
DUMPS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
HISTORY = [
    message("system", "The logo: ", DOT),
    message("user", "First ", DOT, " then"),
    message("assistant", "I drew ", DOT),
    message("user", "Take a screenshot"),
    SAMPLE_CALL,
    message("tool", "The screen: ", DOT, tool_call_id=SAMPLE_CALL["tool_calls"][0]["id"]),
]
TEXTS = ["The logo", "First", "then", "I drew", "Take a screenshot", "The screen"]


@pytest.mark.parametrize(
    ("source", "placeholder"),
    [
        (lambda: EVERYWHERE, "<image>"),
        (lambda: ONLY_USERS, "<image>"),
        (lambda: published("Qwen3.5-4B"), "<|image_pad|>"),
        (lambda: published("mistralai-Ministral-3-14B-Reasoning-2512"), "[IMG]"),
        (lambda: published("google-gemma-4-31B-it"), "<|image|>"),
    ],
)
def test_images_of_every_role_are_shown_in_their_order(source, placeholder):
    template, conversation = template_of(source()), Conversation(HISTORY, [SAMPLE_TOOL])
    rendered = template.render(conversation)
    assert template.shows_images
    assert rendered.text.count(placeholder) == 4
    assert [each.where for each in rendered.images] == [each.where for each in conversation.images]
    places = [rendered.text.index(text) for text in TEXTS]
    assert places == sorted(places)
    assert rendered.text.rindex(placeholder) > places[-1]


def test_a_continued_message_keeps_its_image_or_is_refused():
    ending = {"add_generation_prompt": False, "continue_final_message": True}
    conversation = Conversation(HISTORY[1:3], **ending)
    assert template_of(EVERYWHERE).render(conversation).text.endswith("I drew <image>")
    with pytest.raises(InvalidRequest, match="shows no image in the message"):
        template_of(ONLY_USERS).render(conversation)


@pytest.mark.parametrize("source", [IGNORES, DUMPS])
async def test_a_template_that_shows_no_image_leaves_only_text(saved, serving, source):
    with serving(saved("smolvlm")[0], chat_template=source) as model:
        assert (await model.complete(greedy([message("user", "Hi")]))).token_ids
        with pytest.raises(InvalidRequest, match="no chat template that shows images"):
            await model.complete(greedy([message("user", DOT)]))


async def test_the_processors_template_serves_images_if_the_tokenizers_cannot(
    saved, serving, tmp_path
):
    folder, request = saved("smolvlm")[0], greedy([message("user", DOT, "?")])
    with serving(folder) as model:
        expected = await model.complete(request)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(DUMPS)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": EVERYWHERE}))
    with serving(tmp_path) as model:
        assert (await model.complete(request)).logprobs == expected.logprobs
        text = model.detokenize(model.tokenize(Conversation([message("user", "Hi")])))
    assert text == "user: Hi<|im_end|>"
