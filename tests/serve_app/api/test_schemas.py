"""Constrained output holds on a weak model, sampled at full temperature."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
SCHEMAS = [
    {"type": "object"},
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(ok={"type": "boolean"}) | {"required": []},
    record(mood={"enum": ["glad", "très triste", 3, None]}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 50}),
    record(step={"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 20}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
    record(note={"type": ["string", "null"]}),
    record(at={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x={"type": "integer"})}},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99}]},
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "é"}], "items": False},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
]


@pytest.mark.slow
def test_100_of_100_finished_replies_validate(ask):
    def sample(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        options = {"temperature": 1, "top_p": 1, "seed": seed, "max_tokens": 40}
        return schema, ask("Make up an example.", response_format=wanted, **options).choices[0]

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(sample, range(8 * len(SCHEMAS))))
    finished = [(schema, c.message.content) for schema, c in replies if c.finish_reason == "stop"]
    assert len(finished) >= 100
    assert len({text for _, text in finished}) >= 50
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
