"""The chat dialects around a replica that writes a fixed reply, a few characters at a time."""

import json

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted_replica import FUNCTION, HI, TOOL, call, events_of, scripted


def without_ids(items):
    return [{key: value for key, value in item.items() if "id" not in key} for item in items]


async def test_a_response_has_the_sdks_types_and_the_same_items_streamed_and_whole():
    async with scripted() as server:
        body = {"input": "Hi", "tools": [FUNCTION]}
        whole = (await server.http.post("/v1/responses", json=body)).json()
        events = await events_of(server, "/v1/responses", **body)
        async with server.openai.responses.stream(model="chat", **body) as stream:
            assert (await stream.get_final_response()).output_text == "One moment."

    response = Response.model_validate(whole)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm, two.", "One moment.")
    assert [json.loads(each.arguments) for each in calls] == [{"port": "Dover"}, {"port": "Île"}]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert (typed[0].type, typed[-1].type) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    pieces = [e.delta for e in typed if e.type.endswith("arguments.delta") and e.output_index == 2]
    assert "".join(pieces) == calls[0].arguments


async def test_a_message_has_the_sdks_types_and_the_same_blocks_streamed_and_whole():
    async with scripted() as server:
        body = {"model": "chat", "messages": HI, "tools": [TOOL], "max_tokens": 99}
        whole = (await server.http.post("/v1/messages", json=body)).json()
        events = await events_of(server, "/v1/messages?beta=true", **body)
        async with server.claude.messages.stream(**body) as stream:
            streamed = await stream.get_final_message()
        history = [*HI, {"role": "assistant", "content": streamed.content}, *HI]
        await server.claude.messages.create(**body | {"messages": history})

    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    for message in (Message.model_validate(whole), streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Hm, two.", "One moment.")
        assert thinking.signature == whole["content"][0]["signature"] != ""
        assert [each.input for each in calls] == [{"port": "Dover"}, {"port": "Île"}]
        assert message.stop_reason == "tool_use"
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (5, 4)
    _, turn, _ = server.requests[-1].prompt.messages
    assert (turn["reasoning_content"], turn["content"]) == ("Hm, two.", "One moment.")
    assert [each["id"] for each in turn["tool_calls"]] == [each.id for each in calls]


async def test_a_failure_in_mid_stream_has_each_dialects_form():
    async with scripted("Hello there", "failure") as server:
        events = await events_of(server, "/v1/responses", input="Hi")
        assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
        TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        with pytest.raises(openai.APIError, match="the model broke"):
            async with server.openai.responses.stream(model="chat", input="Hi") as stream:
                await stream.until_done()
        with pytest.raises(anthropic.APIStatusError, match="the model broke"):
            async with server.claude.messages.stream(
                model="chat", messages=HI, max_tokens=9
            ) as stream:
                await stream.until_done()


async def test_a_request_like_those_of_codex():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__sea__", "description": "Seas", "tools": [FUNCTION]},
        {"type": "web_search", "external_web_access": False},
    ]
    reply = call("apply_patch", input="*** Begin\n+é") + call("mcp__sea__tide", port="Dover")
    history = [
        {
            "type": "message",
            "role": "developer",
            "content": [{"type": "input_text", "text": "Go."}],
        },
        *HI,
    ]
    body = {"tools": tools, "instructions": "Code.", "store": False, "prompt_cache_key": "k"}
    body |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    body |= {"reasoning": {"effort": "high", "summary": "auto"}}
    async with scripted(f"<think>Hm.</think>{reply}") as server:
        events = await events_of(server, "/v1/responses", input=history, **body)
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        results = [
            {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"}
            for item in items[1:]
        ]
        await events_of(server, "/v1/responses", input=history + items + results, **body)

    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    _, patch, tide = items
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "*** Begin\n+é")
    assert (tide["namespace"], tide["name"]) == ("mcp__sea__", "tide")
    conversation = server.requests[-1].prompt
    functions = [tool["function"] for tool in conversation.tools]
    assert [each["name"] for each in functions] == ["apply_patch", "mcp__sea__tide"]
    assert grammar["definition"] in functions[0]["description"]
    roles = [message["role"] for message in conversation.messages]
    assert roles == ["system", "system", "user", "assistant", "tool", "tool"]
    assert conversation.messages[3]["reasoning_content"] == "Hm."
    assert [each["function"] for each in conversation.messages[3]["tool_calls"]] == [
        {"name": "apply_patch", "arguments": {"input": "*** Begin\n+é"}},
        {"name": "mcp__sea__tide", "arguments": {"port": "Dover"}},
    ]
    assert conversation.reasoning_effort == "high"


@pytest.mark.parametrize(
    ("thinking", "effort"), [("adaptive", "low"), ("enabled", "low"), ("disabled", "none")]
)
async def test_a_request_like_those_of_claude_code(thinking, effort):
    cached = {"type": "text", "text": "Code.", "cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [cached], "is_error": True}
    messages = [
        *HI,
        {"role": "system", "content": [cached]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    body = {"system": [cached], "messages": messages, "max_tokens": 10**6, "tools": [TOOL]}
    body |= {"thinking": {"type": thinking}, "output_config": {"effort": "low"}}
    body |= {"context_management": {"edits": []}, "metadata": {"user_id": "u"}}
    async with scripted("Done.") as server:
        *_, ending, _ = await events_of(server, "/v1/messages?beta=true", **body)
    assert ending["delta"] == {"stop_reason": "end_turn", "stop_sequence": None}
    conversation = server.requests[0].prompt
    assert [(each["role"], each["content"]) for each in conversation.messages] == [
        ("system", "Code."),
        ("user", "Hi"),
        ("system", "Code."),
        ("assistant", ""),
        ("tool", "Error: Code."),
        ("user", "Go on."),
    ]
    assert conversation.reasoning_effort == effort


def user(*content):
    return [{"role": "user", "content": list(content)}]


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Hi"}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
OUTPUT = {"type": "function_call_output", "call_id": "a"}
MORE = {"type": "additional_tools", "tools": [FUNCTION | {"name": f"f{i}"} for i in range(500)]}
EMPTYING = {"type": "configuration_update", "tools": {"replace": []}}
REFUSED = [
    ("/v1/responses", {"conversation": {"id": "conv_1"}}, "whole history"),
    ("/v1/responses", {"input": [{"type": "mcp_call", "id": "a"}]}, "'mcp_call' items"),
    ("/v1/responses", {"input": user({"type": "input_file"})}, "'input_file' content"),
    ("/v1/responses", {"input": [{"type": "function_call", "name": "f"}]}, "needs 'call_id'"),
    ("/v1/responses", {"input": [MORE | {"tools": [{"type": "computer"}]}]}, "'computer' tools"),
    ("/v1/responses", {"input": [OUTPUT | {"output": [{"type": "input_file"}]}]}, "'input_file'"),
    ("/v1/responses", {"input": [MORE, *[EMPTYING] * 99]}, "limit of 32768"),
    ("/v1/responses", {"input": []}, "input: is empty"),
    ("/v1/responses", {"tools": [{"type": "function"}]}, "needs 'name'"),
    ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "must name a function"),
    ("/v1/responses", {"top_logprobs": 2}, "/v1/chat/completions"),
    ("/v1/responses", {"tools": [{"type": "computer"}]}, "'computer' tools"),
    ("/v1/responses", {"tools": [FUNCTION | {"allowed_callers": ["programmatic"]}]}, "'direct'"),
    ("/v1/responses", {"input": [{"type": "shell_call", "call_id": "a"}]}, "needs 'action'"),
    ("/v1/messages", {"tools": [TOOL | {"allowed_callers": ["code_execution"]}]}, "'direct'"),
    ("/v1/messages", {"messages": user(ADDITION)}, "'f', which is not among the tools"),
    ("/v1/messages", {"messages": user(RESULT | {"status": "running"})}, "status"),
    ("/v1/messages", {"messages": user(DOCUMENT)}, "'document' content"),
    (
        "/v1/messages",
        {"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [DOCUMENT]})},
        "'document' content",
    ),
    ("/v1/messages", {"messages": user({"type": "thinking", "thinking": "a"})}, "a user turn"),
    ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "built into"),
    ("/v1/messages", {"tool_choice": {"type": "tool", "name": "f"}}, "not among the tools"),
    ("/v1/messages", {"messages": user(*[RESULT] * 4097)}, "limit of 4096"),
    ("/v1/messages", {"max_tokens": None}, "max_tokens"),
]


async def test_what_cannot_be_served_is_refused_with_its_cause():
    async with scripted() as server:
        for path, body, words in REFUSED:
            usual = {"input": "Hi"} if "responses" in path else {"messages": HI, "max_tokens": 9}
            response = await server.http.post(path, json=usual | body)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error"), body
            assert words in error["message"]
    assert not server.requests


async def test_chat_keeps_its_own_default_temperature_and_takes_the_other_sampling_fields():
    async with scripted("Hello") as server:
        for body in ({}, {"temperature": 5, "top_k": 3, "stop": "x"}):
            (await server.http.post("/chat", json={"messages": HI} | body)).raise_for_status()
    assert [(each.sampling, each.stop) for each in server.requests] == [
        ({"temperature": 0.6}, ()),
        ({"temperature": 5, "top_k": 3}, ("x",)),
    ]
