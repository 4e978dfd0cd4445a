"""The manual against the code."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from deployments.protocol import specs
from serve_app.cli import app
from serve_app.config import FleetConfig, fleet_application, parse_args

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
REFERENCE = (ROOT / "docs/configuration.md").read_text()


def test_the_reference_and_the_schema_are_current():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))  # `inspect` reads its __file__
    for path, text in script["current_files"]().items():
        assert path.read_text() == text, "run python docs/make_reference.py"


def test_the_reference_has_keys_at_every_depth_and_a_valid_example():
    rows = dict(re.findall(r"^\| `(\S+)` \|([^|]*)\|", REFERENCE, re.MULTILINE))
    assert rows.keys() >= {*FleetConfig.model_fields, *specs.ActionSpec.model_fields}
    assert rows["cluster.nodes[].cpus"] == " required "
    assert rows["clients.NAME.admin"] == " `false` "
    assert rows["replicas.min"] == " `1` "
    example = yaml.safe_load(re.search(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL)[1])
    assert list(parse_args(fleet_application(example)["args"]).models) == ["chat", "ranker"]


def test_the_commands_page_has_every_command_and_flag():
    page = (ROOT / "docs/commands.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`fleetserve {name}" in page
        for flag in (flag for each in command.params for flag in each.opts if flag[:2] == "--"):
            assert flag in page, f"{name} {flag}"


def test_the_index_has_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert pages - set(re.findall(r"\]\(([^)#]*)", index)) == {"README.md"}


def test_the_published_schema_tells_good_configs_from_bad():
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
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
