"""Each tab in headless Chromium against the real fleet.

An answer is replaced only where this fleet cannot give it: reasoning, GPUs, failures.
"""

import random
import re

import pytest
from playwright.sync_api import expect

from examples.sumobot.arena import Bout
from examples.sumobot.policy import actions_of, at_random, scripted
from tests.serve_app.console.steps import (
    COMPLETIONS,
    answer_with,
    chunk,
    download_chats,
    figure,
    press,
    say,
)
from tests.support.fleet import wait_for

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"


def stored_reply(page):
    """As the model wrote it, before it is rendered."""
    return download_chats(page)[0]["messages"][-1]["content"]


def test_fleet_shows_live_load(page, fleet):
    page.goto("/")
    expect(page).to_have_url(f"{fleet.url}/index")
    plan = fleet.http.get("/plan").json()
    expect(page.locator(".models h3")).to_have_text(list(plan["models"]))
    expect(page.locator(".device b")).to_have_text(["CPU", "RAM"])
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute(
        "href", f"{plan['dashboard_url']}/#/serve"
    )
    fleet.http.post("/generate", json={"prompt": "Once", "max_length": 24}).raise_for_status()
    card = page.locator(".models article", has=page.get_by_role("heading", name="gpt"))
    expect(figure(card, "Replicas")).to_have_text(re.compile(r"^[1-9] of 1–"))
    expect(figure(card, "Tokens/s")).to_have_text(re.compile(r"^[1-9]"))
    expect(figure(card, "Latency p50")).to_have_text(re.compile(r"\d m?s"))


def test_fleet_draws_gpus_decisions_and_failures(page, fleet):
    plan = fleet.http.get("/plan").json()
    plan["pools"] = {"gpu": {"gpus_per_node": [2], "gpu_memory_bytes": 24 * 2**30}}
    plan["models"]["chat"] |= {"pool": "gpu", "num_gpus": 0.5, "replicas": 3}
    plan["models"]["gpt"] |= {"pool": "gpu", "num_gpus": 0.125, "replicas": 1}
    plan["scalings"] = [{"deployment": "chat", "replicas": 3, "reason": "40 queued", "at": 1e9}]
    plan["failed"] = {"broken": MARKUP}
    del plan["models"]["reranker"]
    page.route("**/plan", lambda route: route.fulfill(json=plan))
    page.goto("/index")
    first, second = page.locator(".device", has_text="GPU").nth(0), page.locator(".device").nth(1)
    expect(first.locator(".segment")).to_have_text(["chat", "chat"])
    expect(second.locator(".segment")).to_have_text(["chat", "gpt"])
    expect(second).to_contain_text("63% of 24.0 GiB")
    widths = second.evaluate(
        "el => [...el.querySelectorAll('.bar, .segment')].map(e => e.offsetWidth)"
    )
    assert [width / widths[0] for width in widths] == pytest.approx([1, 0.5, 0.125], abs=0.01)
    expect(page.locator(".scalings li")).to_contain_text("chat → 3 replicas40 queued")
    expect(page.locator(".models article", has_text="broken")).to_contain_text(MARKUP)
    page.get_by_role("tab", name="Rerank").click()
    expect(page.get_by_text("no model of the kind “reranker”")).to_be_visible()


def test_chat_sends_its_settings_and_keeps_its_history(page, fleet):
    page.goto("/models/chat/index")
    page.get_by_label("System prompt").fill("Be brief.")
    page.locator("#chat").get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    sent = say(page, "What is the capital of France?")
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (sent["temperature"], sent["max_tokens"], "top_p" in sent) == (0, 8, False)
    expect(page.locator(".assistant .timing")).to_have_text(re.compile(r"First token in \d.*s/s"))
    whole = fleet.openai.chat.completions.create(
        model="chat", messages=sent["messages"], temperature=0, max_tokens=8
    )
    reply = whole.choices[0].message.content
    assert page.locator(".assistant .content").text_content() == reply

    assert say(page, "And of Spain?")["messages"][2] == {"role": "assistant", "content": reply}
    expect(page.locator(".assistant .timing").nth(1)).to_contain_text("tokens/s")
    page.reload()
    press(page, "What is the capital of France?")
    expect(page.locator(".turn")).to_have_count(4)
    press(page, "New chat")
    expect(page.locator(".turn")).to_have_count(0)
    press(page, "Delete What is the capital of France?")
    expect(page.locator(".history li")).to_have_count(0)


def test_chat_stops_and_continues(page, fleet):
    aborted = fleet.load("chat")["aborted"]
    page.goto("/index#chat")
    page.locator("#chat").get_by_label("Temperature").fill("0")
    say(page, "Write a very long story about a lighthouse.")
    content = page.locator(".assistant .content")
    expect(content).to_have_text(re.compile(r"\w+ \w+ \w+"))
    press(page, "Stop")
    wait_for(lambda: fleet.load("chat")["aborted"] > aborted)
    expect(page.get_by_role("button", name="Continue")).to_be_visible()
    start = stored_reply(page)

    page.get_by_label("Max tokens").fill("6")
    with page.expect_request(COMPLETIONS) as sent:
        press(page, "Continue")
    assert sent.value.post_data_json["continue_final_message"] is True
    assert sent.value.post_data_json["messages"][-1] == {"role": "assistant", "content": start}
    expect(page.locator(".assistant .timing")).to_contain_text("6 tokens")
    assert re.fullmatch(re.escape(start) + ".+", stored_reply(page), re.DOTALL)


def test_a_refused_message_goes_back_to_the_composer(page):
    page.goto("/index#chat")
    say(page, text := "word " * 2100 + "end")
    expect(page.locator("#chat .error")).to_contain_text("context of 2048")
    expect(page.get_by_label("Message")).to_have_value(text)
    expect(page.locator(".turn")).to_have_count(0)


def test_reasoning_is_folded_and_output_is_text(page):
    frames = chunk(reasoning_content=MARKUP), chunk(content=MARKUP), chunk("stop"), "[DONE]"
    answer_with(page, COMPLETIONS, *frames)
    answer_with(page, "**/generate/stream", {"token": MARKUP}, {"error": "the engine failed"})
    page.goto("/index#chat")
    say(page, MARKUP)
    expect(page.locator(".content")).to_have_text([MARKUP, MARKUP])
    expect(page.locator(".assistant .reasoning")).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(page.locator(".assistant .reasoning")).to_have_text(MARKUP, use_inner_text=True)
    expect(page.get_by_role("button", name="Continue")).to_be_hidden()
    page.get_by_role("tab", name="Generate").click()
    press(page, "Generate")
    expect(page.locator(".continuation")).to_have_text(MARKUP)
    expect(page.locator("#generate .error")).to_have_text("the engine failed")
    assert (page.locator("main img").count(), page.title()) == (0, "Fleetserve")


def test_a_cut_stream_is_reported_and_can_be_continued(page):
    answer_with(page, COMPLETIONS, chunk(content="Half a"))
    page.goto("/index#chat")
    say(page, "Hello")
    expect(page.locator("#chat .error")).to_contain_text("closed before the reply ended")
    expect(page.get_by_role("button", name="Continue")).to_be_visible()


def test_rerank_draws_a_bar_for_each_score(page):
    page.goto("/index#rerank")
    best = "Berlin had a population of 3,520,031 registered inhabitants."
    page.get_by_label("Documents").fill(f"{MARKUP}\n\n{best}\n")
    press(page, "Rerank")
    expect(page.locator(".results .text")).to_have_text([best, MARKUP])
    for row in page.locator(".results li").all():
        filled, whole = (row.locator(each).bounding_box()["width"] for each in (".segment", ".bar"))
        assert filled / whole == pytest.approx(float(row.locator(".score").inner_text()), abs=0.01)


def test_similarity_ranks_by_the_cosine_of_the_route_s_vectors(page, fleet):
    page.goto("/models/embedder/index")
    press(page, "Compare")
    expect(page.locator("#similarity .text").first).to_have_text(
        best := "A kitten naps on the couch."
    )
    texts = ["The cat is asleep on the sofa.", best]
    first, second = fleet.openai.embeddings.create(model="embedder", input=texts).data
    cosine = sum(a * b for a, b in zip(first.embedding, second.embedding, strict=True))
    shown = page.locator("#similarity .score").first.inner_text()
    assert float(shown) == pytest.approx(cosine, abs=1e-3)


def test_generate_says_when_the_context_is_full(page):
    page.goto("/index#generate")
    page.locator("#generate").get_by_label("Prompt").fill("word" + " word" * 1020)
    press(page, "Generate")
    expect(page.locator("#generate .timing")).to_contain_text("context is full")


def test_generate_streams_what_the_route_answers(page, fleet):
    body = {"prompt": "The capital of France", "max_length": 8, "temperature": 0}
    page.goto("/models/gpt/index")
    panel = page.locator("#generate")
    for label, value in zip(("Prompt", "New tokens", "Temperature"), body.values(), strict=True):
        panel.get_by_label(label).fill(str(value))
    press(page, "Generate")
    expect(panel.locator(".timing")).to_contain_text("in all")
    expected = fleet.http.post("/generate", json=body).json()["generated_text"]
    assert [panel.locator(".continuation").text_content()] == expected


def test_arena_bots_move_on_their_models_answers(page):
    page.goto("/models/sumobot/index")
    page.get_by_label("Orange's model").select_option("action")
    start = page.locator(".bot.blue").get_attribute("transform")
    with page.expect_request("**/models/action/query"):
        press(page, "Start")
    for corner in page.locator(".corner").all():
        expect(corner.locator(".answer")).to_have_text(re.compile("SK|DS|FWD|TL|TR"))
    expect(page.locator(".bot.blue")).not_to_have_attribute("transform", start)
    expect(page.locator(".verdict")).to_have_text(re.compile("wins|draw"))
    page.get_by_role("tab", name="Fleet").click()
    expect(page.locator(".play")).to_have_text("Start")


# Bouts that end: replayed blind, a long stalemate magnifies the last bit of each language's sine.
@pytest.mark.parametrize("seed", [0, 2, 3])
def test_the_arena_has_the_simulators_rules(page, seed):
    rng = random.Random(seed)
    bout, moves, states = Bout(rng), [], []
    bots = [[b.position.real, b.position.imag, b.heading, b.skill_wait_s] for b in bout.bots]
    while not bout.over:
        first, second = bout.states()
        states.append([first.text(), second.text()])
        reply = scripted(second) if seed else at_random(rng)
        moves.append([actions_of(scripted(first)), actions_of(reply)])
        bout.play(*moves[-1])
    replay = """async ([bots, moves]) => {
        const { Bot, Bout } = await import(new URL("console/ring.js", location));
        const bout = new Bout(bots.map((bot) => new Bot(...bot)));
        const states = moves.map((move) => {
            const seen = [bout.state(0), bout.state(1)];
            bout.bots.forEach((bot, index) => bot.obey(move[index]));
            for (let step = 0; step < 5; step++) bout.step();
            return seen;
        });
        return [states, bout.winner, bout.steps];
    }"""
    page.goto("/index")
    assert page.evaluate(replay, [bots, moves]) == [states, bout.winner, bout.steps]


def test_rerank_and_similarity_cut_a_long_text_and_say_so(page):
    page.goto("/index#similarity")
    page.get_by_label("Others").fill("word " * 3000 + "\nA kitten naps.")
    press(page, "Compare")
    expect(page.locator("#similarity small")).to_have_text(
        ["Text 2", "Text 1 · this line was cut to the model's limit"]
    )
    page.get_by_role("tab", name="Rerank").click()
    page.get_by_label("Documents").fill("word " * 3000)
    press(page, "Rerank")
    expect(page.locator("#rerank small")).to_contain_text("the document was cut")


def test_a_model_s_page_opens_by_an_alias_and_names_an_unknown_model(page):
    page.goto("/models/text-embedding-3-small/index")
    expect(page.locator("#similarity .model")).to_be_visible()
    assert page.goto("/models/nobody/index").status == 404
    expect(page.locator("#notice")).to_contain_text("unknown model 'nobody'")
