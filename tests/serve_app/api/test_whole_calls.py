"""No client is given a call that is not whole, as each official SDK accumulates a reply."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from serve_app.http import sse
from tests.support.scripted_replica import FUNCTION, HI, PORT, TOOL, call, events_of, scripted

GOOD = call("tide", port="Dover")
DOVER = {"port": "Dover"}
CHAT_TOOL = {"type": "function", "function": {"name": "tide", "parameters": PORT}}


def written(arguments):
    return f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>'


async def through_chat(server, streamed, **options):
    options = {"model": "chat", "messages": HI, "tools": [CHAT_TOOL]} | options
    if streamed:
        state = ChatCompletionStreamState()
        async for chunk in await server.openai.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        completion = state.current_completion_snapshot
    else:
        completion = await server.openai.chat.completions.create(**options)
    (choice,) = completion.choices
    calls = [json.loads(each.function.arguments) for each in choice.message.tool_calls or ()]
    return calls, choice.message.content or "", choice.finish_reason == "tool_calls"


async def through_responses(server, streamed):
    options = {"model": "chat", "input": HI, "tools": [FUNCTION]}
    if streamed:
        async with server.openai.responses.stream(**options) as stream:
            events = [event async for event in stream]
        response = events[-1].response
        added = [e.item.id for e in events if e.type == "response.output_item.added"]
        assert added == [item.id for item in response.output]
    else:
        response = await server.openai.responses.create(**options)
    calls = [json.loads(each.arguments) for each in response.output if each.type == "function_call"]
    return calls, response.output_text, bool(calls) and response.status == "completed"


async def through_messages(server, streamed):
    options = {"model": "chat", "messages": HI, "tools": [TOOL], "max_tokens": 99}
    if streamed:
        async with server.claude.messages.stream(**options) as stream:
            message = await stream.get_final_message()
    else:
        message = await server.claude.messages.create(**options)
    calls = [block.input for block in message.content if block.type == "tool_use"]
    text = "".join(block.text for block in message.content if block.type == "text")
    return calls, text, message.stop_reason == "tool_use"


async def through_own_chat(server, streamed):
    body = {"messages": HI, "tools": [CHAT_TOOL]}
    if streamed:
        events = await events_of(server, "/chat", **body)
    else:
        events = [(await server.http.post("/chat", json=body | {"stream": False})).json()]
    calls = [json.loads(each["function"]["arguments"]) for each in events[-1].get("tool_calls", ())]
    text = "".join(event["content"] for event in events)
    return calls, text, events[-1]["finish_reason"] == "tool_calls"


QUOTES = written('{"path": "/data/my "old" files", "dry_run": true}')
NO_COMMA = written('{"path": "/data" "dry_run": true}')
CUT = call("tide", path="/data/old", dry_run=True).partition("old")[0]


@pytest.mark.parametrize(
    "through", [through_chat, through_responses, through_messages, through_own_chat]
)
async def test_a_broken_or_cut_call_is_text_and_the_whole_ones_stay(through):
    cases = [
        (f"{QUOTES}\n{GOOD}", "stop", ([DOVER], QUOTES, True)),
        (f"{GOOD}\n{NO_COMMA}\n{GOOD}", "stop", ([DOVER, DOVER], NO_COMMA, True)),
        (QUOTES, "stop", ([], QUOTES, False)),
        (CUT, "stop", ([], CUT, False)),  # by a stop string, say
        (CUT, "length", ([], CUT, False)),
        (f"{GOOD}\n{CUT}", "length", ([DOVER], CUT, False)),
    ]
    async with scripted() as server:
        for server.replica.text, server.replica.ending, expected in cases:
            assert await through(server, True) == await through(server, False) == expected


async def test_a_stream_that_fails_inside_a_call_has_sent_none_of_it():
    async with scripted(CUT, "failure") as server:
        for path, body in {
            "/v1/chat/completions": {"messages": HI, "tools": [CHAT_TOOL]},
            "/v1/responses": {"input": HI, "tools": [FUNCTION]},
            "/v1/messages": {"messages": HI, "tools": [TOOL], "max_tokens": 99},
        }.items():
            text = (await server.http.post(path, json=body | {"stream": True})).text
            assert "the model broke" in text
            assert "call_" not in text


async def test_a_call_of_a_tool_that_tool_choice_rules_out_is_text():
    now = {"type": "function", "function": {"name": "now"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [now]}}
    async with scripted(GOOD) as server:
        got = await through_chat(server, True, tools=[CHAT_TOOL, now], tool_choice=allowed)
    assert got == ([], json.dumps({"name": "tide", "arguments": DOVER}), False)


async def test_events_go_on_while_a_call_is_held(monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.05)
    async with scripted(GOOD) as server:
        server.replica.pause_s = 0.01
        assert await through_responses(server, True) == ([DOVER], "", True)
        assert await through_messages(server, True) == ([DOVER], "", True)
        items = await events_of(server, "/v1/responses", input=HI, tools=[FUNCTION])
        blocks = await events_of(server, "/v1/messages", messages=HI, tools=[TOOL], max_tokens=9)
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(items)
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert [event.type for event in typed[:3]] == [
        "response.created",
        *["response.in_progress"] * 2,
    ]
    assert [event["type"] for event in blocks[:2]] == ["message_start", "ping"]
