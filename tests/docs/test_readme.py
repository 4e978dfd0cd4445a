"""The commands of the README and the default fleet, from a wheel, with only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from serve_app.cli.options import DEFAULT_CONFIG
from tests.support.commands import package_files
from tests.support.models import fetch
from tests.support.network import one_network_at_a_time

pytestmark = [pytest.mark.slow, one_network_at_a_time]

ROOT = Path(__file__).parents[2]
TEXT = "".join((ROOT / page).read_text() for page in ("README.md", "docs/default-fleet.md"))
MAKE, CALLS, COMMANDS = re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)
ISOLATED = ["unshare", "--net", "--map-root-user"]
# The kernel counts every attempt to reach an address that has no route, a DNS look-up included.
SCRIPT = """
unrouted() {{
    nstat --ignore --noupdate --zeros IpOutNoRoutes Ip6OutNoRoutes |
        awk '{{n += $2}} END {{print n}}'
}}
(echo > /dev/udp/127.0.0.1/9) 2>/dev/null || true  # while even loopback is down: it must be counted
unrouted > unrouted_before.txt
ip link set lo up
{up} > up.txt 2>&1 &
trap 'kill $! 2>/dev/null; wait' EXIT
until grep -q 'is ready' up.txt; do kill -0 $!; sleep 1; done
{calls}
curl -s http://127.0.0.1:8000/index > index.txt
{init} > init.txt
{plan} > plan.txt
{status} > status.txt
kill -TERM $!
wait $!
trap - EXIT
unrouted > unrouted_after.txt
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    (application,) = yaml.safe_load(DEFAULT_CONFIG.read_text())["applications"]
    for model in application["args"]["models"].values():
        fetch(model["source"])
    build, site, elsewhere = (tmp_path_factory.mktemp(name) for name in ("build", "site", "run"))
    shutil.copytree(
        ROOT, build / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    pip("wheel", "--no-deps", "--wheel-dir", build, build / "source")
    pip("install", "--no-deps", "--target", site, *build.glob("*.whl"))

    init, plan, up, status = (line.split("#")[0] for line in COMMANDS.splitlines())
    calls = [f"{call} > call{i}.txt" for i, call in enumerate(CALLS.strip().split("\n\n"))]
    script = SCRIPT.format(init=init, plan=plan, up=up, status=status, calls="\n".join(calls))
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    env |= {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{env['PATH']}:/usr/sbin"}
    done = subprocess.run([*ISOLATED, "bash", "-ec", script], cwd=elsewhere, env=env, timeout=800)
    texts = {path.stem: path.read_text() for path in elsewhere.glob("*.txt")}
    assert done.returncode == 0, texts
    return texts | {"site": site}


def test_the_two_commands_are_the_ones_that_ci_and_this_test_run():
    assert [line.split("#")[0].strip() for line in MAKE.splitlines()] == ["make run", "make test"]
    assert "make test\n" in (ROOT / ".ci/run").read_text()
    dry_run = subprocess.run(["make", "--dry-run", "run"], cwd=ROOT, capture_output=True, text=True)
    assert "fleetserve up" in dry_run.stdout


def test_the_wheel_holds_every_file_of_both_packages(outputs):
    assert package_files(outputs["site"]) == package_files(ROOT)


def test_up_with_no_config_serves_each_call_of_the_readme(outputs):
    assert outputs["up"].count("is loaded") == 4
    assert all(word in outputs["up"] for word in ("Dashboard", "token", "Try: curl", "Stopped."))
    *chunks, end = (frame.removeprefix("data: ") for frame in outputs["call0"].split("\n\n")[:-1])
    assert "".join(json.loads(c)["choices"][0]["delta"].get("content", "") for c in chunks).strip()
    assert end == "[DONE]"
    assert json.loads(outputs["call1"])["results"][0]["index"] == 1
    assert "TurnLeft" in json.loads(outputs["call2"])["action"]
    assert json.loads(outputs["call3"])["generated_text"][0]
    assert "<html" in outputs["index"]


def test_init_plan_and_status(outputs):
    assert "config.yaml" in outputs["init"]
    assert all(name in outputs["plan"] for name in ("chat", "reranker", "action", "gpt", "GPU"))
    assert outputs["status"].count("healthy") == 4


def test_a_run_on_cached_models_attempts_no_connection_beyond_loopback(outputs):
    assert 0 < int(outputs["unrouted_before"]) == int(outputs["unrouted_after"])
