"""`fleetserve bench` against the real fleet."""

import json

import pytest
from typer.testing import CliRunner

from serve_app.cli import app

SMALL = ["--streams", "2", "--requests", "1", "--tokens", "4"]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


@pytest.mark.slow
def test_measures_every_model_in_its_own_unit(fleet):
    result = bench(fleet.url, *SMALL, "--json")
    assert result.exit_code == 0, result.output
    figures = json.loads(result.stdout)
    units = {name: each["unit"] for name, each in figures.items()}
    assert units == {
        "chat": "tokens",
        "reranker": "pairs",
        "action": "actions",
        "sumobot": "actions",
        "gpt": "tokens",
        "embedder": "texts",
        "classifier": "texts",
        "whisper": "audio seconds",
    }
    for each in figures.values():
        assert each["requests"] == 2
        assert each["rate_per_s"]["median"] > 0
        assert bool(each["first_token_ms"]) == (each["unit"] == "tokens")
    assert figures["chat"]["first_token_ms"]["p50"] <= figures["chat"]["latency_ms"]["p50"]


def test_prints_a_table_of_the_chosen_model(fleet):
    result = bench(fleet.url, *SMALL, "--model", "reranker")
    assert result.exit_code == 0, result.output
    assert "pairs/s" in result.stdout
    assert "tokens/s" not in result.stdout


def test_an_unknown_model_is_refused_with_the_known_ones(fleet):
    result = bench(fleet.url, "--model", "chta")
    assert result.exit_code == 1
    assert "no model 'chta'" in result.stderr
    assert "reranker" in result.stderr
