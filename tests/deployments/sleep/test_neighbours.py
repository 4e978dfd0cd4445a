import subprocess
import sys

import pytest

from deployments.sleep.neighbours import Neighbours
from tests.deployments.sleep.test_cycle import until

NEIGHBOUR = """
import sys
from deployments.sleep.neighbours import Neighbours
neighbours = Neighbours([sys.argv[1]], print)
for _ in range(2):
    with neighbours.serving(background=False), neighbours.serving(background=False):
        input()
    input()
"""


@pytest.fixture
def other(tmp_path):
    command = [sys.executable, "-c", NEIGHBOUR, tmp_path / "cpu.live"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        yield process
        process.kill()


async def test_background_work_is_held_while_another_process_has_live_requests(tmp_path, other):
    holds = []
    ours = Neighbours([tmp_path / "cpu.live"], holds.append)
    with ours.serving(background=True), ours.serving(background=False):  # its own hold nothing
        for is_held in (True, False):
            await until(lambda is_held=is_held: holds[-1:] == [is_held])
            other.stdin.write(b"\n")
        await until(lambda: holds[-1])
        other.kill()
        await until(lambda: not holds[-1])
