"""The scripts in examples/ run as they are, given only the SDKs' usual variables."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, fleet):
    env = {  # nothing inherited, so no tracing, proxy or real key
        "PATH": os.environ["PATH"],
        "OPENAI_BASE_URL": f"{fleet.url}/v1",
        "OPENAI_API_KEY": "unused",
        "CO_API_URL": fleet.url,
        "CO_API_KEY": "unused",
    }
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_langchain_tools(fleet):
    call, answer = run("langchain_tools.py", fleet).split("\n", 1)
    assert call == "Call: temperature({'city': 'Rome'}) -> It is 17 degrees in Rome."
    assert re.match(r"Answer: .*17", answer, re.DOTALL)


@pytest.mark.parametrize("name", ["rerank_then_answer.py", "retrieve_and_answer.py"])
def test_answers_from_the_right_passage(fleet, name):
    passage, answer = run(name, fleet).split("\n", 1)
    assert passage == "Passage: On Fridays the museum closes at 9 pm."
    assert re.match(r"Answer: .*9", answer, re.DOTALL)
