"""Whatever a request asks for is applied or refused, unless it is a hint."""

import anthropic.types.beta.message_create_params as beta_messages
import anthropic.types.message_create_params as messages
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as completions
import openai.types.responses.response_create_params as responses
import pytest

from serve_app.api.messages.request import MessagesBody
from serve_app.api.openai.requests import ChatCompletionBody, CompletionBody
from serve_app.api.responses.request import ResponsesBody
from serve_app.http.generation import ANY_OBJECT
from tests.support.scripted_replica import HI, PORT, scripted

OPENAI_HINTS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
OPENAI_HINTS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
RESPONSES_HINTS = {"access_programs", "storage_routing", "stream_options", "image"}
RESPONSES_HINTS |= {"max_tool_calls"}  # of hosted tools
RESPONSES_HINTS |= {"truncation", "context_management"}  # a prompt that would need them is a 400
CLAUDE_HINTS = {"cache_control", "metadata", "service_tier", "speed", "inference_geo", "betas"}
CLAUDE_HINTS |= {"diagnostics", "context_management", "server_timeout_minutes", "billing_policy"}
CLAUDE_HINTS |= {"fallbacks", "fallback_credit_token", "user_profile_id", "workspace_id"}

BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/chat": {"messages": HI, "stream": False},
}


@pytest.mark.parametrize(
    ("body", "sdk_type", "hints"),
    [
        (ChatCompletionBody, chat.CompletionCreateParamsStreaming, OPENAI_HINTS),
        (CompletionBody, completions.CompletionCreateParamsStreaming, OPENAI_HINTS),
        (ResponsesBody, responses.ResponseCreateParamsStreaming, OPENAI_HINTS | RESPONSES_HINTS),
        (MessagesBody, messages.MessageCreateParamsStreaming, CLAUDE_HINTS),
        (MessagesBody, beta_messages.MessageCreateParamsStreaming, CLAUDE_HINTS),
    ],
)
def test_every_field_of_the_sdks_is_applied_refused_or_known_as_a_hint(body, sdk_type, hints):
    applied = body.model_json_schema()["properties"].keys()
    assert "model" in sdk_type.__annotations__
    assert sdk_type.__annotations__.keys() - applied - body.refused.keys() - hints == set()
    assert not hints & body.refused.keys()


async def test_each_route_refuses_what_it_would_not_apply_and_takes_what_asks_for_nothing():
    asking = {"dry_multiplier": 0.8, "n_probs": 3, "cache_salt": "a", "return_token_ids": True}
    asking |= {"lora": [{"id": 0}], "reasoning_format": "none", "top_n_sigma": "1"}
    own = {
        "/v1/responses": {"include": ["message.output_text.logprobs"], "conversation": "c"},
        "/v1/messages": {"container": "c", "compaction": {"type": "summarize"}}
        | {"thread": {"type": "continue", "previous_message_id": "a"}, "mcp_servers": [{}]},
    }
    idle = {"dry_multiplier": 0, "dry_base": 1.75, "top_n_sigma": -1, "n_predict": -1, "lora": []}
    idle |= {"cache_salt": None, "priority": 1, "cache_prompt": True, "never_heard_of": {"a": 1}}
    idle |= {"thread": {"type": "create"}, "include": ["reasoning.encrypted_content"]}
    async with scripted("Hello") as server:
        for path, usual in BODIES.items():
            for name, value in (asking | own.get(path, {})).items():
                response = await server.http.post(path, json=usual | {name: value})
                assert response.status_code == 400, (path, name)
                assert f"{name}: is not supported; " in response.text
            (await server.http.post(path, json=usual | idle)).raise_for_status()
        for path, name, value in [
            ("/tokenize", "chat_template", "{{ 1 }}"),
            ("/tokenize", "add_special_tokens", True),
            ("/v1/messages/count_tokens", "mcp_servers", [{}]),
        ]:
            response = await server.http.post(path, json={"messages": HI, name: value})
            assert f"{name}: is not supported" in response.json()["error"]["message"]
    assert len(server.requests) == len(BODIES)


@pytest.mark.parametrize("path", BODIES)
async def test_a_schema_is_enforced_wherever_it_is_put_or_else_refused(path):
    async def post(form):
        field = {"text": {"format": form}} if "responses" in path else {"response_format": form}
        return await server.http.post(path, json=BODIES[path] | field)

    async with scripted("{}") as server:
        for kind in ("json_object", "json_schema"):
            for place in ({"schema": PORT}, {"json_schema": {"name": "a", "schema": PORT}}):
                await post({"type": kind, **place})
        await post({"type": "json_object", "schema": {}})
        for form, words in [
            ({"type": "json_schema"}, "needs"),
            ({"type": "text", "schema": PORT}, "its type must be"),
            ({"type": "json_schema", "json_schema": PORT}, "under the key 'schema'"),
            ({"type": "json_schema", "schema": PORT, "json_schema": {"schema": ANY_OBJECT}}, "two"),
        ]:
            response = await post(form)
            assert response.is_client_error and words in response.text
    assert [each.constraint.value for each in server.requests] == [PORT] * 4 + [ANY_OBJECT]


async def test_llama_cpps_names_for_a_ban_and_a_limit_apply():
    body = {"prompt": "Hi", "logit_bias": {"5": False, "6": 0}, "max_completion_tokens": 40}
    async with scripted("Hello") as server:
        await server.http.post("/v1/completions", json=body)
    (request,) = server.requests
    assert (request.sampling["logit_bias"], request.max_tokens) == ({5: -100, 6: 0}, 40)
