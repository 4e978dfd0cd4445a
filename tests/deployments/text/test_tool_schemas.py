"""The model sees the whole of each tool's schema, whatever its template makes of one."""

import json

import pytest

from deployments.protocol.messages import Conversation
from tests.support.reply_formats import SAMPLES, published, template_of

HI = [{"role": "user", "content": "Hi"}]
# It shows one level of parameters, skips one that is named as a keyword, and fails on a type list.
SIGNATURES = (
    "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
    "{% for k, p in t.function.parameters.properties.items() if k != 'description' %}"
    "{{ ' ' + k + '<' + p.get('type', '') + '>' }}{{ p.description }}{% endfor %}{% endfor %}"
)
OWN = SAMPLES["hermes"].template.replace(SAMPLES["hermes"].tools, SIGNATURES)
TEXT, NULL = {"type": "string"}, {"type": "null"}
STOP = {"type": "object", "properties": {"harbour": {"enum": ["Dover"], "description": "Berth"}}}
CHAIN = {"type": "object", "properties": {"onward": {"$ref": "#/$defs/stop"}, "harbour": TEXT}}


def having(schema, name="target", **more):
    return {"type": "object", "properties": {name: schema}, **more}


SCHEMAS = {
    "ref": (having({"$ref": "#/$defs/stop"}, **{"$defs": {"stop": STOP}}), "harbour Dover Berth"),
    "cycle": (having({"$ref": "#/$defs/stop"}, **{"$defs": {"stop": CHAIN}}), "onward harbour"),
    "root ref": ({"$ref": "#/$defs/stop", "$defs": {"stop": STOP}}, "harbour Dover Berth"),
    "optional": (having({"anyOf": [STOP, NULL], "description": "Goal"}), "harbour null Goal"),
    "type list": (having({"type": ["string", "null"]}), "target string null"),
    "keyword": (having({**TEXT, "description": "Caption"}, "description"), "Caption"),
    "limits": (having({"type": "integer", "maximum": 365, "enum": [7], "default": 7}), "365"),
    "items": (having({"type": "array", "items": STOP}), "harbour Dover Berth"),
}


def prompt(template, parameters):
    function = {"name": "sail", "description": "Sets off", "parameters": parameters}
    return template.render(Conversation(HI, [{"type": "function", "function": function}])).text


@pytest.fixture(
    scope="module",
    params=[
        "own",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "meetkai-functionary-medium-v3.2",
        "Qwen3-Coder",
        "mistralai-Mistral-Nemo-Instruct-2407",
    ],
)
def template(request):
    return template_of(OWN if request.param == "own" else published(request.param))


@pytest.mark.parametrize(("parameters", "words"), SCHEMAS.values(), ids=SCHEMAS)
def test_every_part_of_a_schema_is_in_the_prompt(template, parameters, words):
    text, bare = prompt(template, parameters).lower(), prompt(template, {}).lower()
    assert [word for word in words.lower().split() if text.count(word) <= bare.count(word)] == []
    assert "sets off" in text
    if "Dover" not in words:  # there an enum stands for a type
        assert "target<>" not in text and 'type:<|"|><|"|>' not in text


def test_a_schema_that_the_template_shows_is_left_alone():
    plain = having({**TEXT, "description": "Goal"}, required=["target"], title="Sail")
    assert prompt(template_of(OWN), plain).startswith("sail: Sets off target<string>Goal<|im_")
    for parameters, _ in SCHEMAS.values():
        text = prompt(template_of(SAMPLES["hermes"].template), parameters)
        assert f'"Sets off", "parameters": {json.dumps(parameters)}' in text


def test_a_parameter_that_is_named_as_a_keyword_is_missed_among_the_keywords():
    source = OWN.replace("{{ p.description }}", " description: {{ p.description }}")
    parameters = {"properties": {"description": {"type": "boolean"}, "port": TEXT}}
    assert json.dumps(parameters) in prompt(template_of(source), parameters)


def test_references_that_multiply_give_a_prompt_of_bounded_size():
    node = {"type": "object", "properties": {f"p{i}": {"$ref": "#"} for i in range(40)}}
    assert len(prompt(template_of(OWN), node)) < 10_000
