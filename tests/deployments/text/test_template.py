import json

import pytest

from deployments.errors import InvalidRequest
from deployments.text.control_token_escape import ControlTokenEscape
from deployments.text.template import ChatTemplate
from deployments.text.tools import TOOL_PROMPT
from deployments.tokenization.hf import HfTokenizer
from serve_app.http.messages import ConversationBody
from tests.support.models import SMOL, hub_tokenizer

PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# These show what a template is given. Their comments hold the signs by which a format is told.
DUMP = "{{ {'tools': tools, 'messages': messages} | tojson }}"
SIGNS = {
    "hermes": "{# <tool_call> #}",
    "llama3": "{# <|start_header_id|> parameters #}",
    "mistral": "{# [TOOL_CALLS] #}",
    "mistral_args": "{# [TOOL_CALLS] [ARGS] #}",
}
FUNCTION = {"name": "add", "description": "Adds é", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
HI = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "add", "arguments": arguments}}


HISTORY = [
    HI,
    {"role": "assistant", "tool_calls": [call("call_a", '{"x": 1}'), call("call_b", "")]},
    {"role": "tool", "tool_call_id": "call_a", "content": "one"},
    {"role": "tool", "tool_call_id": "call_b", "content": [{"type": "text", "text": "two"}]},
]


@pytest.fixture
def render(tokenizers):
    def render(source, messages, **body):
        template = ChatTemplate(
            source, {"eos_token": "</s>"}, ControlTokenEscape(tokenizers["hf-spelled"])
        )
        return template.render(ConversationBody(messages=messages, **body).conversation())

    return render


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ],
)
def test_a_real_template_renders_as_in_transformers(options):
    original = hub_tokenizer(SMOL)
    tokenizer = HfTokenizer(original)
    escape, messages = (
        ControlTokenEscape(tokenizer),
        [HI, {"role": "assistant", "content": "Well, "}],
    )
    template = ChatTemplate(tokenizer.chat_template, tokenizer.template_tokens, escape)
    rendered = template.render(ConversationBody(messages=messages, **options).conversation())
    expected = original.apply_chat_template(messages, return_dict=False, **options)
    assert escape.encode(rendered.text) == expected


def test_every_role_and_shape_becomes_a_plain_turn(render):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "user", "content": "c", "name": "Ann"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "d"}]},
        {"role": "assistant", "content": None, "refusal": "e"},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{broken"}},
        {"role": "function", "name": "f", "content": "g"},
        {"role": "assistant", "tool_calls": [{"custom": {"name": "h", "input": "i"}}]},
    ]
    assert render(PLAIN, messages).text == (
        "[system]a\nb[end][user]c[end][assistant]d[end][assistant]e[end]"
        '[assistant]<tool_call>\n{"name": "f", "arguments": "{broken"}\n</tool_call>[end]'
        "[user]<tool_response>\ng\n</tool_response>[end]"
        '[assistant]<tool_call>\n{"name": "h", "arguments": {"input": "i"}}\n</tool_call>[end]'
        "[assistant]"
    )


def test_a_template_without_tools_gets_them_in_the_system_prompt(render):
    prompt = TOOL_PROMPT.format(tools=json.dumps(FUNCTION, ensure_ascii=False))
    rendered = render(PLAIN, [SYSTEM, *HISTORY], tools=TOOLS)
    assert rendered.tool_format == "hermes"
    assert rendered.text == (
        f"[system]Be brief.\n\n{prompt}[end][user]Hi[end][assistant]"
        '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>[end][user]'
        "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>[end]"
        "[assistant]"
    )
    assert render(PLAIN, [HI], tools=TOOLS).text.startswith(f"[system]{prompt}[end][user]Hi")


def test_tool_choice_none_hides_the_tools(render):
    assert render(PLAIN, [HI], tools=TOOLS, tool_choice="none") == render(PLAIN, [HI])
    assert render(PLAIN, [HI]).tool_format is None


@pytest.mark.parametrize("tool_format", SIGNS)
def test_a_template_with_tools_gets_them_and_the_history(render, tool_format):
    rendered = render(SIGNS[tool_format] + DUMP, HISTORY, tools=TOOLS)
    given = json.loads(rendered.text)
    assert (rendered.tool_format, given["tools"]) == (tool_format, TOOLS)
    turns = [m["tool_calls"] for m in given["messages"] if m["role"] == "assistant"]
    assert list(map(len, turns)) == ([1, 1] if tool_format == "llama3" else [2])
    calls = [each for turn in turns for each in turn]
    assert [each["function"]["arguments"] for each in calls] == [{"x": 1}, {}]
    ids = [each["id"] for each in calls]
    assert [m["tool_call_id"] for m in given["messages"][-2:]] == ids and len(set(ids)) == 2
    if tool_format == "mistral":
        assert all(len(each) == 9 and each.isalnum() for each in ids)


def test_a_format_that_cannot_be_parsed_is_replaced_by_the_system_prompt(render):
    xml_calls = "{# <tool_call><function= #}{{ 'OWN' if tools }}" + PLAIN
    assert render(xml_calls, [HI], tools=TOOLS) == render(PLAIN, [HI], tools=TOOLS)


def test_the_tool_use_template_is_for_requests_with_tools(render):
    named = {"default": PLAIN, "tool_use": SIGNS["hermes"] + DUMP}
    assert render(named, [HI]).text == "[user]Hi[end][assistant]"
    assert json.loads(render(named, [HI], tools=TOOLS).text)["tools"] == TOOLS


def test_a_template_without_a_system_role_gets_its_text_in_the_first_turn(render):
    source = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + PLAIN
    assert render(source, [SYSTEM, HI]).text == "[user]Be brief.\n\nHi[end][assistant]"
    with pytest.raises(InvalidRequest, match="no system") as caught:
        render(source, [SYSTEM])
    assert caught.value.field == "messages"


def test_a_prompt_may_end_inside_the_reasoning(render):
    thinking = PLAIN + "{{ '<think>\n' if enable_thinking }}"
    assert render(thinking, [HI], chat_template_kwargs={"enable_thinking": True}).in_reasoning
    assert not render(thinking, [{"role": "user", "content": "<think>"}]).in_reasoning
    for begun, expected in [("<think>Well", True), ("<think>Well</think>So", False), ("So", False)]:
        messages = [HI, {"role": "assistant", "content": begun}]
        rendered = render(PLAIN, messages, continue_final_message=True)
        assert (rendered.text.endswith(begun), rendered.in_reasoning) == (True, expected)


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "eos_token"])
def test_a_client_cannot_replace_the_renderers_arguments(render, name):
    with pytest.raises(InvalidRequest, match=name):
        render(PLAIN, [HI], chat_template_kwargs={name: "x"})


@pytest.mark.parametrize("source", ["{{ ''.__class__.__name__ }}", "{{ messages.clear() }}"])
def test_a_template_runs_in_the_sandbox(render, source):
    with pytest.raises(InvalidRequest, match="unsafe"):
        render(source, [HI])


def test_a_message_is_not_run_as_a_template(render):
    assert "{{ 6 * 7 }}" in render(PLAIN, [{"role": "user", "content": "{{ 6 * 7 }}"}]).text
