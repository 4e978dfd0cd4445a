"""The tutorial's commands and edits, in order, as its reader would make them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from serve_app.config import fleet_application
from tests.support.fleet import wait_for
from tests.support.models import fetch
from tests.support.network import in_own_network

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"```(sh|yaml)\n(.*?)```", TUTORIAL, re.DOTALL)


class Reader:
    """One terminal runs the fleet. The other keeps its variables from block to block."""

    def __init__(self, folder):
        self.folder, self.fleet, self.banner = folder, None, folder / "banner.txt"
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        (folder / "variables").touch()

    def follow(self, language, block):
        if language == "yaml":
            return self.edit(yaml.safe_load(block)["args"])
        return self.up(block) if block.startswith("fleetserve up") else self.run(block)

    def edit(self, args):
        path = self.folder / "config.yaml"
        document = yaml.safe_load(path.read_text())
        fleet_application(document)["args"] |= args
        path.write_text(yaml.safe_dump(document, sort_keys=False))

    def up(self, command):
        self.stop()
        with self.banner.open("w") as out:
            self.fleet = subprocess.Popen(
                command.split(), cwd=self.folder, env=self.env, stdout=out, stderr=out
            )
        wait_for(lambda: "is ready" in self.banner.read_text() or self.fleet.poll(), 600)
        assert self.fleet.poll() is None, self.banner.read_text()
        return self.banner.read_text()

    def run(self, block):
        script = f". ./variables\n{block}\ndeclare -p $(compgen -v | grep _KEY$) PATH > variables"
        done = subprocess.run(
            ["bash", "-ec", script], cwd=self.folder, env=self.env, input=b"", capture_output=True
        )
        assert done.returncode == 0, (block, done.stdout, done.stderr)
        return done.stdout.decode()

    def stop(self):
        if self.fleet and self.fleet.poll() is None:
            self.fleet.send_signal(signal.SIGINT)
            assert self.fleet.wait(120) == 0


@pytest.fixture
def reader(tmp_path):
    for source in set(re.findall(r"source: ([\w/.-]+)", TUTORIAL)):
        fetch(source)
    yield (reader := Reader(tmp_path))
    reader.stop()


@pytest.mark.slow
@in_own_network
def test_the_tutorial_goes_from_one_model_to_a_shared_fleet(reader):
    outputs = [reader.follow(*block) for block in BLOCKS]
    planned, _, chatted, _, applied, _, _, shared, statuses, watched = outputs
    assert "Wrote config.yaml" in planned
    in_terminal, _, completion = chatted.rpartition("\n")
    assert in_terminal.strip() and json.loads(completion)["choices"][0]["message"]["content"]
    changes, _, embedded = applied.rpartition("\n")
    assert "restart" not in changes
    assert len(json.loads(embedded)["data"][0]["embedding"]) == 384
    assert shared.count("is loaded") == 2
    assert statuses.split() == ["401", "200", "403"]
    assert watched.count("healthy") == 2
    assert re.search(r"search +embedder", watched)
