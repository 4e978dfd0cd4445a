"""Frameworks that refer to stored responses hold three turns with a real model."""

import json
import subprocess
from pathlib import Path

import pytest

AI_SDK = Path(__file__).parents[3] / ".venv-ai-sdk"
TURNS = ["My name is Ann.", "I live in Dover.", "What is my name?"]
# Its default settings, but for a short and greedy reply. The second turn is streamed.
SCRIPT = """
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";

const [baseURL, ...turns] = process.argv.slice(1);
const model = createOpenAI({ baseURL, apiKey: "unused" })("chat");
const messages = [];
for (const [index, content] of turns.entries()) {
  messages.push({ role: "user", content });
  const ask = index === 1 ? streamText : generateText;
  const result = await ask({ model, messages, temperature: 0, maxOutputTokens: 8 });
  messages.push(...(await result.response).messages);
  const { input } = (await result.request).body;
  console.log(JSON.stringify({ input, id: (await result.response).id, text: await result.text }));
}
"""


def check_against_whole_history(fleet, replies, last_id):
    texts = [TURNS[0], replies[0], TURNS[1], replies[1], TURNS[2]]
    items = fleet.openai.responses.input_items.list(last_id, order="asc").data
    assert [item.content[0].text for item in items] == texts
    history = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    whole = fleet.openai.chat.completions.create(model="chat", messages=history, max_tokens=1)
    assert fleet.openai.responses.retrieve(last_id).usage.input_tokens == whole.usage.prompt_tokens


def test_langchain_sends_only_the_last_turn(fleet):
    from langchain_openai import ChatOpenAI

    settings = {"model": "chat", "temperature": 0, "max_tokens": 8, "api_key": "unused"}
    model = ChatOpenAI(base_url=f"{fleet.url}/v1", use_previous_response_id=True, **settings)
    messages = []
    for turn in TURNS:
        messages.append(("user", turn))
        messages.append(model.invoke(messages))
    ids = [reply.response_metadata["id"] for reply in messages[1::2]]
    assert fleet.openai.responses.retrieve(ids[2]).previous_response_id == ids[1]
    check_against_whole_history(fleet, [reply.text for reply in messages[1::2]], ids[2])


@pytest.mark.slow
def test_the_vercel_ai_sdk_refers_to_items(fleet):
    if not AI_SDK.exists():
        pytest.fail("This test needs tests/support/install_ai_sdk.sh to be run", pytrace=False)
    command = ["node", "--input-type=module", "--eval", SCRIPT, f"{fleet.url}/v1", *TURNS]
    done = subprocess.run(command, cwd=AI_SDK, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    *_, last = turns = [json.loads(line) for line in done.stdout.splitlines()]
    assert [item["type"] for item in last["input"][1::2]] == ["item_reference"] * 2
    check_against_whole_history(fleet, [turn["text"] for turn in turns], last["id"])
