"""Runs the `fleetserve` command, in this process or in one of its own."""

import os
import resource
import subprocess
import sys
from types import SimpleNamespace

from typer.testing import CliRunner

from serve_app.cli import app


def fleetserve(*words, stdin=None):
    return CliRunner().invoke(app, list(map(str, words)), input=stdin)


def start_fleetserve(*words, env=None, file_bytes=None, **options):
    """A limit on the size of a file stands in for a full disk."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [sys.executable, "-B", "-m", "serve_app", *map(str, words)],
        env=os.environ | (env or {}),
        preexec_fn=limit if file_bytes else None,
        text=True,
        **streams | options,
    )


def run_fleetserve(*words, **options):
    with start_fleetserve(*words, **options) as process:
        return SimpleNamespace(output=process.communicate()[0], exit_code=process.returncode)


def assert_one_error(result, cause):
    (line,) = (each for each in result.output.splitlines() if not each.startswith("Downloading"))
    assert result.exit_code == 1 and line.startswith("Error: ") and cause in line, result.output


def package_files(root):
    """Of both packages, in a checkout or an install."""
    paths = [*root.glob("serve_app/**/*"), *root.glob("deployments/**/*")]
    return {p.relative_to(root) for p in paths if p.is_file() and "__pycache__" not in p.parts}
