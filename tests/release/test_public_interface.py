"""All that a release made public is still there. Additions pass, and removals fail."""

from pathlib import Path

import pytest

from serve_app.config import fleet_application, parse_args, read_document
from tests.release.surface import surface

HERE = Path(__file__).parent


def missing(released, present):
    """A required field may become optional, and not the reverse."""
    return [fact for fact in released if fact not in present and f"{fact}?" not in present]


@pytest.mark.parametrize("pinned", sorted(HERE.glob("v*/surface.txt")), ids=lambda p: p.parent.name)
def test_routes_fields_keys_flags_and_import_paths_are_kept(pinned):
    released = pinned.read_text().splitlines()
    assert len(released) > 600
    assert missing(released, surface()) == []


def test_the_comparison_notices_a_removal_and_a_newly_required_field():
    assert missing(["a", "b", "c?", "d"], {"a", "c", "d?", "e"}) == ["b", "c?"]


@pytest.mark.parametrize("name", ["config.yaml", "cluster-config.yaml"])
def test_the_released_configs_load(name):
    config = parse_args(fleet_application(read_document(HERE / "v1" / name))["args"])
    assert {spec.kind for spec in config.models.values()} == {"chat", "reranker", "action", "gpt"}
