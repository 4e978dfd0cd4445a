"""The manual against the code."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from deployments.protocol import specs
from serve_app.cli import app
from serve_app.config import FleetConfig, fleet_application, json_schema, parse_args

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
REFERENCE = (ROOT / "docs/configuration.md").read_text()
SECTIONS = {
    "The fleet: `args`": (FleetConfig, None),
    "Every model": (specs.BaseSpec, None),
    "Kinds `chat`, `gpt` and `action`": (specs.GenerativeSpec, specs.BaseSpec),
    "Kind `gpt`": (specs.GptSpec, specs.GenerativeSpec),
    "Kind `action`": (specs.ActionSpec, specs.GenerativeSpec),
    "Kind `reranker`": (specs.RerankerSpec, specs.BaseSpec),
    "Kind `transcription`": (specs.TranscriptionSpec, specs.BaseSpec),
}


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_reference_has_every_key_with_its_default(heading):
    settings, base = SECTIONS[heading]
    section = REFERENCE.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE))
    keys = settings.model_fields.keys() - (base.model_fields if base else ())
    assert rows.keys() - {"kind"} == keys - {"kind"}
    for key in keys - {"kind", "prompt_template"}:
        field, stated = settings.model_fields[key], rows[key].strip(" `")
        if field.is_required():
            assert stated == "required", key
        elif field.default is None or isinstance(field.default, str | int | float):
            assert yaml.safe_load(stated) == field.default, key


def test_the_reference_has_every_command_and_a_valid_example():
    for command in app.registered_commands:
        assert f"`fleetserve {command.callback.__name__}" in REFERENCE
    example = yaml.safe_load(re.search(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL)[1])
    assert list(parse_args(fleet_application(example)["args"]).models) == ["chat", "ranker"]


def test_the_published_schema_is_current_and_tells_good_configs_from_bad():
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert schema == json_schema()
    for name in ("config.yaml", "cluster/config.yaml"):
        jsonschema.validate(yaml.safe_load((ROOT / name).read_text()), schema)
    misspelt = (ROOT / "config.yaml").read_text().replace("source:", "sauce:")
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(misspelt), schema)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_python_example_runs(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    exec(code, {})
    assert "'total_requests': 4" in capsys.readouterr().out
