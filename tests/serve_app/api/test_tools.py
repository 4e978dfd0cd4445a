"""Structured output and tool calls through OpenAI's SDK, on both backends."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.models import SMOL, hub_tokenizer

QUESTION = [{"role": "user", "content": "Is it warm in Oslo?"}]


class Weather(BaseModel):
    city: Literal["Oslo", "Rome"]


class Report(BaseModel):
    about: Weather
    warm: bool


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {}}}
WEATHER["function"]["parameters"] = Weather.model_json_schema()
NOW = {"type": "function", "function": {"name": "now"}}


def bias(**by_text):
    return {hub_tokenizer(SMOL).encode(text)[0]: value for text, value in by_text.items()}


def test_parse_gives_a_pydantic_model(fleet, model):
    reply = fleet.openai.chat.completions.parse(
        model=model, messages=QUESTION, response_format=Report, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Report)


def test_json_object(ask):
    reply = ask(response_format={"type": "json_object"}, logit_bias=bias(**{"}": 100, "{}": 100}))
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"[0-9]/[a-c]"}, r"[0-9]/[a-c]"),
        ({"guided_choice": ["up", "down"]}, "up|down"),
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"structured_outputs": {"regex": "x[yz]"}}, "x[yz]"),
        ({"structured_outputs": {"choice": ["left"]}}, "left"),
        ({"structured_outputs": {"json": {"enum": [7]}}}, "7"),
    ],
)
def test_vllms_constraints(complete, body, pattern):
    (choice,) = complete(extra_body=body, max_tokens=8).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_a_named_tool_is_called_and_its_result_goes_back(fleet, model, ask):
    tool = openai.pydantic_function_tool(Weather)
    choice = {"type": "function", "function": {"name": "Weather"}}
    reply = fleet.openai.chat.completions.parse(
        model=model, messages=QUESTION, tools=[tool], tool_choice=choice, temperature=0
    )
    message = reply.choices[0].message
    (call,) = message.tool_calls
    assert (message.content, reply.choices[0].finish_reason) == (None, "tool_calls")
    assert isinstance(call.function.parsed_arguments, Weather)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees."}
    history = [*QUESTION, message.to_dict(), result]
    assert ask(messages=history, tools=[tool], max_tokens=2).choices[0].message.content is not None
    tokens = fleet.http.post("/tokenize", json={"model": model, "messages": history}).json()
    prompt = hub_tokenizer(SMOL).decode(tokens["tokens"])
    assert call.function.arguments in prompt and "<tool_response>\nIt is 31 degrees." in prompt


def test_two_streamed_calls(ask):
    # Optional tools let the reply be the one choice, which the parser takes as the model's own.
    calls = [{"name": "now", "arguments": {}}, {"name": "weather", "arguments": {"city": "Oslo"}}]
    text = "Wait." + "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    options = {"extra_body": {"guided_choice": [text]}, "logit_bias": bias(Wait=100)}
    chunks = ask(tools=[NOW, WEATHER], max_tokens=128, stream=True, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    deltas = [delta for choice in choices for delta in choice.delta.tool_calls or ()]
    heads = [delta for delta in deltas if delta.id]
    assert [(head.index, head.type) for head in heads] == [(0, "function"), (1, "function")]
    assert heads[0].id != heads[1].id
    for head, call in zip(heads, calls, strict=True):
        arguments = "".join(d.function.arguments for d in deltas if d.index == head.index)
        assert {"name": head.function.name, "arguments": json.loads(arguments)} == call
    assert "".join(choice.delta.content or "" for choice in choices) == "Wait."
    assert (choices[-1].finish_reason, choices[-1].delta.tool_calls) == ("tool_calls", None)


def test_the_streaming_helper_joins_a_required_call(fleet, model):
    options = {"tools": [NOW, WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    with fleet.openai.chat.completions.stream(
        model=model, messages=QUESTION, seed=0, **options
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    valid = [("now", {}), ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert (call.function.name, json.loads(call.function.arguments)) in valid
    assert choice.finish_reason == "tool_calls"


def test_a_call_that_is_cut_short_is_not_made(ask):
    (choice,) = ask(tools=[NOW], tool_choice="required").choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_tool_choice_decides_which_tools_the_model_sees(fleet):
    def prompt(choice):
        body = {"messages": QUESTION, "tools": [NOW, WEATHER], "tool_choice": choice}
        return hub_tokenizer(SMOL).decode(fleet.http.post("/tokenize", json=body).json()["tokens"])

    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}
    seen = [re.findall(r'"name": "(now|weather)"', prompt(c)) for c in ("auto", only_now, "none")]
    assert seen == [["now", "weather"], ["now"], []]
