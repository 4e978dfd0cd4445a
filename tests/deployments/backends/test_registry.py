"""A backend is one folder and one line, and nothing outside it knows its name."""

import ast
import shutil
from pathlib import Path

import pytest

from deployments.protocol.specs import BACKEND_PACKAGES
from tests.support.fleet import running_fleet
from tests.support.models import GPT2

ROOT = Path(__file__).parents[3]
PACKAGES = ("deployments", "serve_app")


@pytest.mark.slow
def test_a_toy_backend_is_planned_and_served(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copytree(Path(__file__).with_name("toy"), tmp_path / "deployments/backends/toy")
    specs, opening = tmp_path / "deployments/protocol/specs.py", "BACKEND_PACKAGES = {\n"
    line = '    "toy": "deployments.backends.toy",\n'
    specs.write_text(specs.read_text().replace(opening, opening + line))

    models = {"parrot": {"kind": "gpt", "source": GPT2, "backend": "toy"}}
    with running_fleet(models, env={"PYTHONPATH": str(tmp_path)}) as fleet:
        assert fleet.http.get("/plan").json()["models"]["parrot"]["share"]["backend"] == "toy"
        assert fleet.http.get("/health").json()["models"]["parrot"]["backend"] == "toy"
        reply = fleet.openai.completions.create(model="parrot", prompt="Say ha", max_tokens=3)
        assert reply.choices[0].text == " ha ha ha"


def test_no_comparison_outside_the_backends_names_one():
    def names_a_backend(node):
        constants = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        return "backend" in ast.unparse(node) and not constants.isdisjoint(BACKEND_PACKAGES)

    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if "backends" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare) and names_a_backend(node)
    ]
    assert found == []
