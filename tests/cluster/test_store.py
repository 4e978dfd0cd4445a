"""What a real fleet keeps, with no `store` set, across a killed ingress and a restart."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.fleet import Launched, document_for, wait_for
from tests.support.models import SMOL

pytestmark = pytest.mark.slow

ENDLESS = {"input": "Go", "background": True, "extra_body": {"ignore_eos": True}}


@contextmanager
def up(folder, models):
    fleet = Launched(document_for(models), folder)
    try:
        fleet.wait_until_ready()
        yield fleet
    finally:
        fleet.stop()


def status_of(fleet, response):
    with suppress(httpx.HTTPError, ValueError):  # while the ingress is away
        return fleet.http.get(f"/v1/responses/{response.id}", timeout=5).json().get("status")


def test_an_edited_fleet_on_another_port_finds_its_responses_and_usage(tmp_path):
    chat = {"kind": "chat", "source": SMOL, "max_context": 2048}
    with up(tmp_path, {"chat": chat}) as fleet:
        lost = fleet.openai.responses.create(**ENDLESS)
        wait_for(lambda: status_of(fleet, lost) == "in_progress")
        (ingress,) = fleet.pids("ingress")
        os.kill(ingress, signal.SIGKILL)
        wait_for(lambda: status_of(fleet, lost) == "failed", 300)

        before = fleet.http.get("/usage").json()["models"]["chat"]["requests"]
        stopped = fleet.openai.responses.create(**ENDLESS)
        first = fleet.openai.responses.create(input="Hi", max_output_tokens=4, store=True)
    with up(tmp_path, {"chat": chat | {"aliases": ["new"]}}) as fleet:
        assert fleet.openai.responses.retrieve(first.id) == first
        assert "stopping" in fleet.openai.responses.retrieve(stopped.id).error.message
        second = fleet.openai.responses.create(
            input="Go on", previous_response_id=first.id, max_output_tokens=1
        )
        assert second.usage.input_tokens > first.usage.total_tokens
        command = [sys.executable, "-m", "serve_app", "usage", fleet.url, "--csv"]
        _, *rows = subprocess.check_output(command, text=True).splitlines()
        assert sum(int(row.split(",")[3]) for row in rows) == before + 3
