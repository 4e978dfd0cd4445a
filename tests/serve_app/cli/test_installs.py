"""An install from a git URL serves a model. The README's test does the same for a wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import package_files
from tests.support.network import in_own_network

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SITE_VARIABLE = "FLEETSERVE_TEST_SITE"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Only what git would commit. The dependencies are those that are installed here."""
    if SITE_VARIABLE not in os.environ:  # the test runs again, with no network
        clone, site = tmp_path / "clone", tmp_path / "site"
        shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
        git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            subprocess.run([*git, *words], check=True, capture_output=True)
        install = ["install", "--quiet", "--no-deps", "--target", site, f"git+file://{clone}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        monkeypatch.setenv(SITE_VARIABLE, str(site))
    return Path(os.environ[SITE_VARIABLE])


@in_own_network
def test_chat_starts_a_fleet_from_a_git_install_and_leaves_nothing(
    site, tiny_chat_folder, tmp_path
):
    assert package_files(site) == package_files(ROOT)
    (home := tmp_path / "elsewhere").mkdir()
    env = os.environ | {"PYTHONPATH": str(site), "XDG_STATE_HOME": str(home), "TMPDIR": str(home)}
    done = subprocess.run(
        [site / "bin" / "fleetserve", "chat", tiny_chat_folder, "--max-tokens", "8"],
        input="Hello",
        capture_output=True,
        text=True,
        cwd=home,
        env=env,
    )
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.strip()
    assert list(home.iterdir()) == []
    assert psutil.CONN_LISTEN not in {each.status for each in psutil.net_connections()}
