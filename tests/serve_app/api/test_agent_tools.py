"""The tools that agents run and load along the way, through the official SDKs."""

import json
from itertools import pairwise

import agents
import jsonschema
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from serve_app.routing.content_keys import prefix_key
from tests.support.scripted_models import save_scripted_model, serving_folder
from tests.support.scripted_replica import FUNCTION, HI, PORT, TOOL, call, events_of, scripted

SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds", "parameters": PORT}
DEFERRED = {"defer_loading": True, "description": "High water"}
NOW = {"name": "now", "input_schema": {"type": "object"}}
RAN = {"stdout": "a.txt", "stderr": "slow", "outcome": {"type": "exit", "exit_code": 2}}


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def assert_grows(before, after):
    """The later request keeps the earlier one's prompt as its start, and its replica."""
    assert after.prompt.listed_tools == before.prompt.listed_tools
    assert after.prompt.messages[: len(before.prompt.messages)] == before.prompt.messages
    assert prefix_key(after) == prefix_key(before)


@pytest.mark.parametrize(
    ("tool", "arguments", "key", "result", "text"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls", "pwd"], "timeout_ms": 50},
            "action",
            {"type": "shell_call_output", "output": [RAN, {**RAN, "outcome": {"type": "timeout"}}]},
            "a.txt\nstderr: slow\nExit code: 2\na.txt\nstderr: slow\nTimed out",
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls", "-l"], "working_directory": "/tmp"},
            "action",
            {"type": "local_shell_call_output", "output": "a.txt"},
            "a.txt",
        ),
        (
            {"type": "apply_patch"},
            {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+é"},
            "operation",
            {"type": "apply_patch_call_output", "status": "failed", "output": "No such file"},
            "Error: No such file",
        ),
        (
            SEARCH,
            {"port": "any"},
            "arguments",
            {"type": "tool_search_output", "execution": "client", "tools": []},
            "No function was found.",
        ),
    ],
    ids=lambda value: value if value in ("action", "operation", "arguments") else "",
)
async def test_a_built_in_tool_is_offered_called_and_read_back(tool, arguments, key, result, text):
    name = tool["type"]
    options = {"model": "chat", "tools": [tool, {"type": "web_search"}]}
    async with scripted(call(name, **arguments)) as server:
        events = await events_of(server, "/v1/responses", input=HI, **options)
        whole = await server.openai.responses.create(
            input=HI, tool_choice={"type": name}, **options
        )
        async with server.openai.responses.stream(input=HI, **options) as stream:
            (item,) = (await stream.get_final_response()).output
        id_key = "id" if name == "local_shell" else "call_id"
        history = [*HI, item, result | {id_key: item.call_id}]
        await server.openai.responses.create(input=history, **options)

    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    for each in (item, *whole.output, *Response.model_validate(events[-1]["response"]).output):
        assert (each.type, each.status) == (f"{name}_call", "completed")
        assert each.model_dump()[key].items() >= arguments.items()
    assert [each.type for each in whole.tools] == [name]
    _, forced, first, second = server.requests
    assert forced.prompt.tool_required
    (offered,) = first.prompt.tools
    jsonschema.validate(arguments, offered["function"]["parameters"])
    _, turn, answer = second.prompt.messages
    (past,) = turn["tool_calls"]
    assert json.dumps(past["function"]) == json.dumps({"name": name, "arguments": arguments})
    assert (answer["tool_call_id"], answer["content"]) == (past["id"], text)
    assert_grows(first, second)


async def test_arguments_that_make_no_item_of_the_tools_type_are_text():
    tools = [{"type": "shell"}, {"type": "apply_patch"}, {"type": "custom", "name": "sql"}]
    async with scripted() as server:
        for name, arguments in [
            ("shell", {"commands": "ls"}),
            ("shell", {"commands": ["rm -r *"], "cwd": "/tmp/build"}),
            ("apply_patch", {"type": "create_file", "path": "a.txt"}),
            ("sql", {"input": "DELETE FROM t", "where": "id = 1"}),
        ]:
            server.replica.text = call(name, **arguments)
            response = await server.openai.responses.create(model="chat", input=HI, tools=tools)
            assert [item.type for item in response.output] == ["message"]
            assert json.loads(response.output_text) == {"name": name, "arguments": arguments}


async def test_the_agents_sdk_runs_a_shell_call():
    async with scripted(call("shell", commands=["ls"])) as server:

        def run(request):
            server.replica.text = f"I ran {request.data.action.commands}."
            return "a.txt"

        agents.set_tracing_disabled(True)
        model = agents.OpenAIResponsesModel("chat", server.openai)
        agent = agents.Agent("a", model=model, tools=[agents.ShellTool(executor=run)])
        assert (await agents.Runner.run(agent, "Hi")).final_output == "I ran ['ls']."
    assert server.requests[1].prompt.messages[-1]["content"] == "a.txt\nExit code: 0"


async def test_a_tool_that_a_search_finds_is_described_in_place_and_can_be_called():
    found = {"type": "namespace", "name": "sea", "description": "", "tools": [FUNCTION | DEFERRED]}
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {"port": "any"}}
    output = {"type": "tool_search_output", "call_id": "a", "tools": [found]}
    async with scripted(call("sea__tide", port="Dover")) as server:
        create = server.openai.responses.create
        await create(model="chat", input=HI, tools=[SEARCH, found])
        response = await create(model="chat", input=[*HI, search, output], tools=[SEARCH, found])
        await create(model="chat", input=HI, tools=[{"type": "tool_search"}, found])
    before, after, hosted = server.requests
    assert names(before.prompt.tools) == ["tool_search"]
    assert names(after.prompt.tools) == ["tool_search", "sea__tide"]
    assert names(hosted.prompt.listed_tools) == ["sea__tide"]  # nothing could find it
    assert json.dumps(PORT) in after.prompt.messages[-1]["content"]
    assert (response.output[0].namespace, response.output[0].name) == ("sea", "tide")
    assert_grows(before, after)


async def test_the_turn_after_a_search_comes_from_the_cache(tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    save_scripted_model(tmp_path, template, call("tool_search", port="any"))
    options = {"model": "chat", "tools": [SEARCH, FUNCTION | DEFERRED], "temperature": 0}
    async with serving_folder(tmp_path) as client:
        first = await client.responses.create(input=HI, **options)
        (search,) = first.output
        found = {
            "type": "tool_search_output",
            "call_id": search.call_id,
            "tools": options["tools"][1:],
        }
        second = await client.responses.create(input=[*HI, search, found], **options)
        model = client.text_model
        prompts = [model.detokenize(model.tokenize(each.prompt)) for each in client.requests]
    assert [prompt.count("High water") for prompt in prompts] == [0, 1]
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


async def test_items_add_and_remove_tools_and_change_settings():
    def added(name):
        return {
            "type": "additional_tools",
            "role": "developer",
            "tools": [FUNCTION | {"name": name}],
        }

    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "high"},
        "text": {"format": {"type": "json_schema", "name": "port", "schema": PORT}},
        "tools": {
            "add": [{"definition": {"type": "shell"}}],
            "remove": [{"type": "function", "name": "tide"}],
        },
    }
    only_a = {"replace": [{"reference": {"type": "function", "name": "a"}}]}
    items = [added("a"), added("b"), *HI, added("tide"), update, update | {"tools": only_a}]
    async with scripted(call("tide", port="Dover")) as server:
        responses = [
            await server.openai.responses.create(input=items[:end], reasoning={"effort": "low"})
            for end in (3, 4, 5, 6)
        ]
    first, second, third, _ = server.requests
    assert (names(first.prompt.listed_tools), first.prompt.messages) == (["a", "b"], HI)
    assert [names(each.prompt.tools) for each in server.requests[1:]] == [
        ["a", "b", "tide"],
        ["a", "b", "shell"],
        ["a"],
    ]
    assert [each.output[0].type for each in responses[1:3]] == ["function_call", "message"]
    assert (second.prompt.reasoning_effort, third.prompt.reasoning_effort) == ("low", "high")
    assert (second.constraint, third.constraint.value) == (None, PORT)
    assert_grows(first, second)
    assert_grows(second, third)


async def test_messages_load_add_and_remove_tools():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    reference = {"type": "tool_reference", "tool_name": "tide"}
    turns = [
        *HI,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "now", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [reference]}],
        },
        change("tool_addition", type="tool_definition", definition=NOW | {"name": "moon"}),
        change("tool_removal", type="tool_reference", name="tide"),
        change("tool_addition", type="tool_reference", name="tide"),
    ]
    tools = [NOW, TOOL | DEFERRED | {"strict": True, "input_examples": [{"port": "Hull"}]}]
    options = {"model": "chat", "max_tokens": 99, "tools": tools}
    async with scripted(call("tide", port="Dover")) as server:
        create = server.claude.beta.messages.create
        replies = [await create(messages=turns[:end], **options) for end in (1, 3, 4, 5, 6)]
        await create(messages=HI, tool_choice={"type": "tool", "name": "tide"}, **options)
    *requests, forced = server.requests
    assert [names(each.prompt.tools) for each in requests] == [
        ["now"],
        ["now", "tide"],
        ["now", "tide", "moon"],
        ["now", "moon"],
        ["now", "moon", "tide"],
    ]
    assert [each.stop_reason for each in replies[1:]] == [
        "tool_use",
        "tool_use",
        "end_turn",
        "tool_use",
    ]
    *_, result, moon, tide = requests[-1].prompt.messages
    assert [each["role"] for each in (result, moon, tide)] == ["tool", "system", "system"]
    assert result["content"] == tide["content"]
    assert all(part in tide["content"] for part in ("High water", "Hull", json.dumps(PORT)))
    assert requests[1].prompt.tools[1]["function"]["strict"]
    assert names(forced.prompt.listed_tools) == ["tide"]
    for before, after in pairwise(requests):
        assert_grows(before, after)


async def test_a_system_turn_can_expire_and_set_the_effort():
    note = {"role": "system", "content": "Note", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "max"}}
    turns = [*HI, note, {"role": "assistant", "content": "Ho"}, *HI, effort, note]
    async with scripted("Done.") as server:
        await server.claude.beta.messages.create(model="chat", max_tokens=9, messages=turns)
    prompt = server.requests[0].prompt
    assert [each["content"] for each in prompt.messages] == ["Hi", "Ho", "Hi", "Note"]
    assert prompt.reasoning_effort == "max"


async def test_claude_codes_billing_header_costs_no_turn_its_prefix_or_its_replica():
    def system(cch):
        header = f"x-anthropic-billing-header: cc_version=2.1.0.{cch}; cch={cch};"
        return [{"type": "text", "text": text} for text in (header, "Code.")]

    later = [*HI, {"role": "assistant", "content": "Ho"}, *HI]
    async with scripted("Done.") as server:
        for cch, messages in (("1a", HI), ("2b", later)):
            options = {"system": system(cch), "messages": messages, "max_tokens": 9}
            await server.claude.messages.create(model="chat", **options)
        # As gateways translate it.
        joined = [{"role": "system", "content": system("3c")}]
        apart = [{"role": "developer", "content": block["text"]} for block in system("4d")]
        await server.openai.chat.completions.create(model="chat", messages=joined + later)
        await server.openai.responses.create(model="chat", input=apart + later)
    first, *others = server.requests
    assert first.prompt.messages == [{"role": "system", "content": "Code."}, *HI]
    for other in others:
        assert_grows(first, other)
