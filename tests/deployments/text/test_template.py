import json

import pytest

from deployments.errors import InvalidRequest
from deployments.text.template import ChatTemplate
from deployments.text.tools import TOOL_PROMPT
from deployments.tokenization.hf import HfTokenizer
from serve_app.http.messages import ConversationBody
from tests.support import reply_formats
from tests.support.models import SMOL, hub_tokenizer
from tests.support.reply_formats import SAMPLES, each_format, name_of, template_of

PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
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


def render(source, messages, **body):
    return template_of(source).render(ConversationBody(messages=messages, **body).conversation())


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
    messages = [HI, {"role": "assistant", "content": "Well, "}]
    template = ChatTemplate(tokenizer.chat_template, tokenizer)
    rendered = template.render(ConversationBody(messages=messages, **options).conversation())
    expected = original.apply_chat_template(messages, return_dict=False, **options)
    assert template.escape.encode(rendered.text) == expected


def test_every_role_and_shape_becomes_a_plain_turn():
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


def test_a_template_without_tools_gets_them_in_the_system_prompt():
    prompt = TOOL_PROMPT.format(tools=json.dumps(FUNCTION, ensure_ascii=False))
    rendered = render(PLAIN, [SYSTEM, *HISTORY], tools=TOOLS)
    assert rendered.format.name == "generic"
    assert rendered.text == (
        f"[system]Be brief.\n\n{prompt}[end][user]Hi[end][assistant]"
        '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>[end][user]'
        "<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>[end]"
        "[assistant]"
    )
    assert render(PLAIN, [HI], tools=TOOLS).text.startswith(f"[system]{prompt}[end][user]Hi")


def test_tool_choice_none_hides_the_tools():
    assert render(PLAIN, [HI], tools=TOOLS, tool_choice="none") == render(PLAIN, [HI])


@each_format
def test_a_format_is_known_by_what_its_template_renders(name):
    template = template_of(SAMPLES[name].template)
    assert (template.format_name, template.format_reason) == (name_of(name), None)


@each_format
def test_the_prompt_has_the_tools_and_the_past_calls_in_the_models_own_format(name):
    calls = [{"id": n, "function": {"name": n, "arguments": a}} for n, a in reply_formats.CALLS]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "Low"} for c in calls]
    messages = [HI, {"role": "assistant", "tool_calls": calls}, *results]
    text = render(SAMPLES[name].template, messages, tools=reply_formats.TOOLS).text
    assert SAMPLES[name].first in text and SAMPLES[name].second in text
    assert text.count("Low") == 2 and "Århus" in text and "tool_response" not in text


def test_a_template_that_lists_no_tools_gets_an_example_in_its_own_format():
    text = render(SAMPLES["deepseek_v3.1"].template, [HI], tools=TOOLS).text
    assert "Adds é" in text and '<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{"' in text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{# tools <tool_call> #}" + PLAIN, "takes no tools"),
        (SAMPLES["glm"].template.replace("% (k, v)", "% (k, v | e)"), "cannot be read back"),
        (SAMPLES["hermes"].template.replace("in messages", "in messages[:2]"), "result"),
    ],
    ids=["a comment", "escaped values", "no results"],
)
def test_a_template_that_fails_the_round_trip_gets_the_generic_prompt(source, reason):
    template = template_of(source)
    assert template.format_name == "generic" and reason in template.format_reason
    text = render(source, [HI], tools=TOOLS).text
    assert "You can call these functions" in text and "Tools: " not in text


def test_the_tool_use_template_is_for_requests_with_tools():
    named = {"default": PLAIN, "tool_use": SAMPLES["hermes"].template}
    assert render(named, [HI]).text == "[user]Hi[end][assistant]"
    assert render(named, [HI], tools=TOOLS).text.startswith("Tools: [")


def test_each_of_two_templates_has_its_own_tags():
    named = {"default": SAMPLES["new_named"].template, "tool_use": SAMPLES["hermes"].template}
    assert render(named, [HI]).format.prose.thought == ("⟦hm⟧", "⟦ok⟧")
    assert render(named, [HI], tools=TOOLS).format.name == "hermes"


def test_a_turns_header_is_not_taken_for_a_tag_of_the_answer():
    source = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    assert template_of(source).format.markers(frozenset({"<|im_start|>", "think", "<"})) == ()


def test_a_multimodal_template_gets_the_text_as_parts():
    parts = "{% for part in m.content %}{{ part.text if part.type == 'text' }}{% endfor %}"
    assert render(PLAIN.replace("{{ m.content }}", parts), [HI]).text == "[user]Hi[end][assistant]"


def test_text_that_no_repair_gets_into_the_prompt_is_refused():
    with pytest.raises(InvalidRequest, match="leave out the text of a user message"):
        render("{{ messages[-1].content }}", [HI, {"role": "assistant", "content": "Yes?"}, HI])


NO_LATE_SYSTEM = {
    "drops": PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"),
    "refuses": "{{ 1 / 0 if 'system' in messages[1:] | map(attribute='role') }}" + PLAIN,
    "hoists": PLAIN.replace("in messages", "in messages | sort(attribute='role')"),
}


@pytest.mark.parametrize("source", NO_LATE_SYSTEM.values(), ids=NO_LATE_SYSTEM)
def test_a_later_system_message_stays_in_its_place(source):
    messages = [SYSTEM, HI, {"role": "developer", "content": "In Danish."}]
    assert render(PLAIN, messages).text.endswith("[user]Hi[end][system]In Danish.[end][assistant]")
    expected = "[system]Be brief.[end][user]Hi\n\nIn Danish.[end][assistant]"
    assert render(source, messages).text == expected


def test_a_fault_of_ours_is_not_blamed_on_the_request(monkeypatch):
    monkeypatch.setattr("deployments.text.tools.results_as_text", lambda messages: messages.typo)
    with pytest.raises(AttributeError):
        render(PLAIN, [HI])


@pytest.mark.parametrize(
    ("source", "in_reasoning"),
    [
        (PLAIN + "<idea>\n", True),
        (PLAIN + "{{ '<idea></idea>' if enable_thinking is false }}", False),
        (PLAIN.replace("m.content", "m.content.split('</idea>')[-1]"), False),
    ],
    ids=["opened", "switched off", "cut out"],
)
def test_the_tags_of_reasoning_that_a_template_never_renders(source, in_reasoning):
    source = source.replace("<idea>\n", "{{ '<idea>\n' if add_generation_prompt }}")
    rendered = render(source, [HI])
    text = "Hm</idea>Yes" if in_reasoning else "<idea>Hm</idea>Yes"
    found = reply_formats.parse([text], rendered.format, in_reasoning=rendered.in_reasoning)
    assert found == ("Hm", "Yes", [])


def test_reasoning_effort_reaches_the_switches_at_the_nearest_level():
    source = (
        "{{ raise_exception('no') if reasoning_effort | default('high') not in ('none', 'high') }}"
        "{{ enable_thinking }} {{ reasoning_effort }} " + PLAIN
    )
    for effort, expected in [(None, "  ["), ("none", "False none"), ("low", "True high")]:
        assert render(source, [HI], reasoning_effort=effort).text.startswith(expected)
    own = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}
    assert render(source, [HI], **own).text.startswith("False high")


def test_effort_none_closes_the_reasoning_of_a_template_without_a_switch():
    for source, ending in [
        (PLAIN + "<think>", "[assistant]<think></think>"),
        (SAMPLES["mistral_args"].template, "assistant:[THINK][/THINK]"),
        (PLAIN, "[end][assistant]"),
    ]:
        rendered = render(source, [HI], reasoning_effort="none")
        assert rendered.text.endswith(ending) and not (rendered.in_reasoning or rendered.may_think)


def test_the_generation_tag_and_a_templates_own_queue():
    source = (
        "{% set queue = [] %}{% for m in messages %}{% set _ = queue.append(m.content) %}"
        "{% generation %}{{ queue.pop() }}{% endgeneration %}{% endfor %}"
    )
    assert render(source, [HI]).text == "Hi"


def test_a_template_without_a_system_role_gets_its_text_in_the_first_turn():
    source = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + PLAIN
    assert render(source, [SYSTEM, HI]).text == "[user]Be brief.\n\nHi[end][assistant]"
    with pytest.raises(InvalidRequest, match="no system") as caught:
        render(source, [SYSTEM])
    assert caught.value.field == "messages"


def test_a_prompt_may_end_inside_the_reasoning():
    thinking = PLAIN + "{{ '<think>\n' if enable_thinking }}"
    assert render(thinking, [HI], chat_template_kwargs={"enable_thinking": True}).in_reasoning
    assert not render(thinking, [{"role": "user", "content": "<think>"}]).in_reasoning
    for begun, expected in [("<think>Well", True), ("<think>Well</think>So", False), ("So", False)]:
        messages = [HI, {"role": "assistant", "content": begun}]
        rendered = render(PLAIN, messages, continue_final_message=True)
        assert (rendered.text.endswith(begun), rendered.in_reasoning) == (True, expected)


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "eos_token"])
def test_a_client_cannot_replace_the_renderers_arguments(name):
    with pytest.raises(InvalidRequest, match=name):
        render(PLAIN, [HI], chat_template_kwargs={name: "x"})


@pytest.mark.parametrize("source", ["{{ ''.__class__.__name__ }}", "{{ messages.clear() }}"])
def test_a_template_runs_in_the_sandbox(source):
    with pytest.raises(InvalidRequest, match="unsafe"):
        render(source, [HI])


def test_a_message_is_not_run_as_a_template():
    assert "{{ 6 * 7 }}" in render(PLAIN, [{"role": "user", "content": "{{ 6 * 7 }}"}]).text
