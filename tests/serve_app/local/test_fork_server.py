import psutil
import pytest

from serve_app.local.worker_stub import can_fork

ENV = {"A": "1"}


@pytest.mark.parametrize(
    ("context", "forks"),
    [
        ({"env_vars": ENV, "command_prefix": [], "container": {}}, True),
        ({}, False),
        ({"env_vars": ENV | {"HF_HOME": "/data"}}, False),
        ({"env_vars": ENV, "py_executable": "/venv/bin/python"}, False),
        ({"env_vars": ENV, "command_prefix": ["cd", "/code", "&&"]}, False),
    ],
)
def test_only_a_worker_with_the_servers_own_environment_is_forked(context, forks):
    assert can_fork(context, ENV) == forks


def test_a_local_fleets_replicas_are_forked(fleet):
    (pid,) = fleet.pids("reranker")
    assert "serve_app.local.fork_server" in psutil.Process(pid).parent().cmdline()
