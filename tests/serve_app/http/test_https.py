import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.config import ConfigError
from serve_app.http import https
from tests.support.certificates import make_certificate
from tests.support.fleet import Launched, document_for
from tests.support.network import OUTSIDE, assert_only_keys_open_ports, in_own_network

KEY = "sk-5d20f7e91c4f1d9c0b7ae82a66d013"
MODELS = {"action": {"kind": "action", "source": "builtin:sumobot"}}
FILES = {"ssl_certfile": "fleet.crt", "ssl_keyfile": "fleet.key"}


def fleetserve(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"ssl_certfile": None}, "needs both"),
        ({"ssl_keyfile": ""}, "needs both"),
        ({"ssl_keyfile": "lost.key"}, "ssl_keyfile: cannot read .*/lost.key: No such file"),
        ({"ssl_ca_certs": "."}, "ssl_ca_certs: cannot read .* Is a directory"),
        ({"ssl_certfile": "fleet.key"}, "ssl_certfile: .* holds no certificate"),
        ({"ssl_keyfile": "fleet.crt"}, "that certificate's private key"),
        ({"ssl_keyfile": "other.key", "ssl_keyfile_password": "word"}, "KEY_VALUES_MISMATCH"),
        ({"ssl_certfile": "other.crt", "ssl_keyfile": "other.key"}, "ssl_keyfile_password"),
    ],
)
def test_files_that_cannot_serve_are_named(tmp_path, edit, cause):
    make_certificate(tmp_path)
    make_certificate(tmp_path, "other", password="word")
    with pytest.raises(ConfigError, match=cause):
        https.check(https.with_absolute_paths(FILES | edit, tmp_path))


def test_files_saved_on_windows_serve_but_not_behind_haproxy(tmp_path):
    options = make_certificate(tmp_path, password="word")
    for path in map(Path, options.values()):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    https.check(options | {"ssl_keyfile_password": "word"})
    with pytest.raises(ConfigError, match='RAY_SERVE_ENABLE_HA_PROXY to "0"'):
        https.check(options, has_haproxy=True)


def test_up_refuses_a_missing_file_before_ray_starts(tmp_path):
    launched = Launched(document_for(MODELS) | {"http_options": FILES}, tmp_path)
    assert launched.process.wait(300) == 1
    assert f"cannot read {tmp_path}/fleet.crt" in launched.output


@pytest.mark.slow
@in_own_network
def test_up_serves_https_on_every_interface_and_the_commands_reach_it(tmp_path, monkeypatch):
    make_certificate(tmp_path)
    monkeypatch.setenv("FLEETSERVE_API_KEY", KEY)
    document = document_for(MODELS) | {"http_options": FILES | {"host": "0.0.0.0"}}
    fleet = Launched(document, tmp_path, env={"FLEETSERVE_API_KEYS": KEY}, port=8000)
    try:
        fleet.wait_until_ready()
        assert "API        https://127.0.0.1:8000" in fleet.output
        example = re.search("Try: (.*)", fleet.output)[1].replace("$KEY", KEY)
        assert json.loads(subprocess.check_output(shlex.split(example)))["action"]
        assert assert_only_keys_open_ports(fleet.token_path.parent) == {8000}

        assert "healthy" in fleetserve("status").output
        assert fleetserve("bench", "--streams", 1).exit_code == 0
        by_another_name = ("status", "https://LOCALHOST:8000")
        assert "--ca-file" in fleetserve(*by_another_name).output
        trust = ("--ca-file", tmp_path / "fleet.crt")
        assert "healthy" in fleetserve(*by_another_name, *trust).output
        assert "mismatch" in fleetserve("status", f"https://{OUTSIDE}:8000", *trust).output

        make_certificate(tmp_path)  # a renewal
        assert "Applied." in fleetserve("apply", fleet.config).output
        document["http_options"]["host"] = "127.0.0.1"
        fleet.config.write_text(yaml.safe_dump(document))
        assert "http_options.host cannot change" in fleetserve("apply", fleet.config).output
    finally:
        fleet.stop()
