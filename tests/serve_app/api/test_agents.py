"""`/v1/responses` and `/v1/messages` on a real fleet, through the clients that agents use."""

import json
import re
from functools import partial
from typing import Literal

import agents
import anthropic
import openai
import pytest
from pydantic import BaseModel

QUESTION = "What is the temperature in Rome?"
ASK = [{"role": "user", "content": QUESTION}]
GREEDY = {"extra_body": {"temperature": 0}}


class Place(BaseModel):
    city: Literal["Rome"]


@pytest.fixture
def claude(fleet):
    return anthropic.Anthropic(base_url=fleet.url, api_key="unused", max_retries=0)


@pytest.fixture
def chat_reply(fleet):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    options = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 6}
    return fleet.openai.chat.completions.create(**options)


def test_a_response_equals_the_chat_completion(fleet, chat_reply):
    response = fleet.openai.responses.create(
        model="chat", instructions="Be brief.", input=QUESTION, temperature=0, max_output_tokens=6
    )
    assert response.output_text == chat_reply.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == chat_reply.usage.total_tokens


def test_a_streamed_response_is_parsed_into_its_type(fleet):
    with fleet.openai.responses.stream(model="chat", input=QUESTION, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Rome")


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_calls_its_tool_and_answers(fleet, streamed):
    cities = []

    @agents.function_tool(is_enabled=lambda *_: not cities)  # so small a model would call it again
    def temperature(city: Literal["Rome"]) -> str:
        """Look up today's temperature in a city."""
        cities.append(city)
        return "It is 17 degrees in Rome."

    class Report(BaseModel):
        degrees: Literal[17]

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0)
    agent = agents.Agent(
        "weather",
        model=agents.OpenAIResponsesModel("chat", client),
        model_settings=agents.ModelSettings(
            temperature=0, tool_choice="required", parallel_tool_calls=False, max_tokens=64
        ),
        tools=[temperature],
        output_type=Report,
    )
    if streamed:
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert "run_item_stream_event" in [event.type async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, QUESTION)
    assert (cities, result.final_output) == (["Rome"], Report(degrees=17))


def test_a_message_equals_the_chat_completion_and_its_tokens_are_counted(claude, chat_reply):
    options = {"model": "chat", "system": "Be brief.", "messages": ASK}
    with claude.beta.messages.stream(**options, max_tokens=6, **GREEDY) as stream:
        message = stream.get_final_message()
    (block,) = message.content
    assert (block.text, message.stop_reason) == (
        chat_reply.choices[0].message.content,
        "max_tokens",
    )
    prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert prompt_tokens == chat_reply.usage.prompt_tokens
    assert claude.messages.count_tokens(**options).input_tokens == prompt_tokens


def test_a_prefill_is_continued_up_to_a_stop_sequence(claude):
    messages = [*ASK, {"role": "assistant", "content": "a, b, c, d, e, f,"}]
    message = claude.messages.create(
        model="chat", messages=messages, max_tokens=4096, stop_sequences=["zz", " h"], **GREEDY
    )
    assert (message.content[0].text, message.stop_reason) == (" g,", "stop_sequence")
    assert message.stop_sequence == " h"


def test_a_tool_is_used_and_its_result_goes_back(claude):
    tools = [{"name": "temperature", "input_schema": Place.model_json_schema()}]
    options = {"model": "chat", "max_tokens": 48, "tools": tools, **GREEDY}
    forced = {"type": "tool", "name": "temperature"}
    with claude.messages.stream(messages=ASK, tool_choice=forced, **options) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert (call.name, call.input, message.stop_reason) == (
        "temperature",
        {"city": "Rome"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 17 degrees in Rome."}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    answer = claude.messages.create(messages=ASK + turns, tool_choice={"type": "none"}, **options)
    assert "17" in answer.content[0].text


def test_a_message_keeps_to_its_output_format(claude):
    output = {"format": {"type": "json_schema", "schema": Place.model_json_schema()}}
    output["format"]["schema"]["additionalProperties"] = False
    message = claude.messages.create(
        model="chat", messages=ASK, max_tokens=32, output_config=output
    )
    assert json.loads(message.content[0].text) == {"city": "Rome"}


def test_a_long_prompt_is_refused_in_the_words_that_make_agents_compact(fleet, claude):
    long = [{"role": "user", "content": " a" * 3000}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(model="chat", messages=long, max_tokens=8, stream=True)
    assert raised.value.body["error"]["message"].startswith(
        "prompt is too long: 3030 tokens > 2047 maximum"
    )
    with pytest.raises(openai.BadRequestError) as raised:
        fleet.openai.responses.create(model="chat", input=long)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(anthropic.NotFoundError, match="the models are") as raised:
        claude.messages.count_tokens(model="nope", messages=ASK)
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_a_schema_beside_json_object_is_enforced(fleet):
    form = {"type": "json_object", "schema": Place.model_json_schema()}
    form["schema"]["additionalProperties"] = False
    reply = fleet.openai.chat.completions.create(
        model="chat", messages=ASK, response_format=form, max_tokens=32
    )
    assert json.loads(reply.choices[0].message.content) == {"city": "Rome"}


def test_a_custom_tools_input_matches_its_regex(fleet):
    form = {"type": "grammar", "syntax": "regex", "definition": "R[0-9]{2}|Q[0-9]{2}"}
    tools = [{"type": "custom", "name": "temperature", "format": form}]
    response = fleet.openai.responses.create(
        model="chat", input=QUESTION, tools=tools, tool_choice=tools[0], max_output_tokens=48
    )
    assert re.fullmatch(form["definition"], response.output[0].input)


def test_no_tokens_warm_the_cache_for_a_turn_with_another_billing_header(fleet, claude):
    def options(cch):
        texts = [f"x-anthropic-billing-header: cch={cch};", "Warm the pot. " * 20]
        system = [{"type": "text", "text": text} for text in texts]
        return {"model": "chat", "system": system, "messages": ASK}

    warmed = claude.messages.create(**options("1a"), max_tokens=0)
    with claude.messages.stream(**options("2b"), max_tokens=0) as stream:
        again = stream.get_final_message()
    for message in (warmed, again):
        assert (message.content, message.stop_reason) == ([], "max_tokens")
        assert message.usage.output_tokens == 0
    assert warmed.usage.input_tokens > 80
    assert claude.messages.create(**options("3c"), max_tokens=1).usage.input_tokens == 1

    create = partial(fleet.openai.responses.create, model="chat", input="Warm the cup. " * 20)
    response = create(prompt_cache_options={"prewarm": True})
    assert (response.status, response.output) == ("completed", [])
    assert create(max_output_tokens=1).usage.input_tokens_details.cached_tokens > 80
