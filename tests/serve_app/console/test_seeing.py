"""SmolVLM on a real fleet answers about a picture, in each SDK and in the console."""

import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anthropic
import openai
import pytest
import yaml
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from tests.serve_app.console.steps import box, converse, give_file
from tests.support.fleet import document_for, running_fleet
from tests.support.pictures import data_url, encoded, plain, raw_png, saved

pytestmark = pytest.mark.slow

MODEL = {"kind": "chat", "source": "HuggingFaceTB/SmolVLM-256M-Instruct"}
QUESTION = "What color is the circle?"


@pytest.fixture(scope="module")
def fleet():
    with running_fleet({"eyes": MODEL}) as running:
        yield running


def disc(colour, background="white"):
    """Wide, so that the model cuts it into few tiles."""
    picture = Image.new("RGBA", (512, 128), background)
    ImageDraw.Draw(picture).circle((256, 64), 56, fill=colour)
    return picture


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_openai(fleet):
    url = data_url(saved(disc("red").convert("RGB"), "JPEG"), "image/jpeg")
    options = {"model": "eyes", "temperature": 0}
    image = {"type": "image_url", "image_url": {"url": url}}
    messages = user(image, {"type": "text", "text": QUESTION})
    reply = fleet.openai.chat.completions.create(messages=messages, max_tokens=16, **options)
    assert "red" in reply.choices[0].message.content.lower()
    count = fleet.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert count == reply.usage.prompt_tokens > 64

    items = user(
        {"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}
    )
    response = fleet.openai.responses.create(input=items, max_output_tokens=16, **options)
    assert response.output_text == reply.choices[0].message.content
    assert response.usage.input_tokens_details.cached_tokens > 64

    image["image_url"]["url"] = url[: len(url) // 8 * 4 + 3]  # only decoding finds this out
    with pytest.raises(openai.BadRequestError, match=r"messages.0.content.0: .* truncated"):
        fleet.openai.chat.completions.create(messages=messages, stream=True, **options)


def test_anthropic_with_the_picture_in_a_tool_result(fleet):
    client = anthropic.Anthropic(base_url=fleet.url, api_key="unused", max_retries=0)
    cut_out = disc("blue", background=0)
    source = {"type": "base64", "media_type": "image/png", "data": encoded(saved(cut_out))}
    image = {"type": "image", "source": source}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    messages = [
        *user({"type": "text", "text": "Look."}),
        {"role": "assistant", "content": [call]},
        *user(result, {"type": "text", "text": QUESTION}),
    ]
    reply = client.messages.create(
        model="eyes", messages=messages, max_tokens=16, extra_body={"temperature": 0}
    )
    assert "blue" in reply.content[0].text.lower()
    counted = client.messages.count_tokens(model="eyes", messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_the_console(page):
    page.goto("/models/eyes/index")
    page.locator("#chat").get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("16")
    box(page).focus()
    give_file(page, "paste", "disc.png", saved(disc("green")), "image/png")
    converse(page, QUESTION)
    expect(page.locator(".assistant .content")).to_contain_text("green", ignore_case=True)


def test_a_photo_passes_the_front_and_image_settings_change_in_place(fleet, tmp_path):
    def count(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return fleet.http.post("/tokenize", json={"messages": user(*parts)})

    photo = data_url(raw_png(8064, 6048).ljust(20 * 2**20))
    assert count(photo, photo).json()["count"] > 128
    (tmp_path / "red.png").write_bytes(plain())
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        url, pids = f"http://127.0.0.1:{host.server_port}/red.png", fleet.pids("eyes")
        assert "data URL" in count(url).text
        models = {"eyes": MODEL | {"max_images": 1}}
        document = document_for(models, image_hosts=[f"127.0.0.1:{host.server_port}"])
        fleet.config.write_text(yaml.safe_dump(document))
        apply = ["apply", fleet.config, "--port", str(fleet.port)]
        subprocess.run([sys.executable, "-m", "serve_app", *apply], check=True)
        assert count(url).json() == count(data_url(plain())).json()
    assert "max_images allows 1" in count(url, url).text
    assert fleet.pids("eyes") == pids
