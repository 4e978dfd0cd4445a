import os
import stat

import pytest

from deployments.files import folders
from deployments.files.artifacts import cached_on_machine

STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    usual = os.umask(0)
    yield
    os.umask(usual)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def entry(text):
    return cached_on_machine("test", 1, lambda folder: (folder / "out").write_text(text))


def test_all_is_private_as_it_is_made_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "chmod")
    folders.model_cache("gguf", "model")
    folders.write_private(tmp_path / "token", "secret")
    entry("ours")
    assert {mode(path) for path in tmp_path.rglob("*") if path.is_dir()} == {0o700}
    assert mode(tmp_path / "token") == 0o600
    with pytest.raises(FileExistsError):
        folders.write_private(tmp_path / "token", "through a link, perhaps")


def test_a_cache_that_others_could_read_is_closed_and_kept(tmp_path):
    old = entry("old")
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    assert entry("new") == old and (old / "out").read_text() == "old"
    assert mode(tmp_path / "fleetserve") == 0o700


@as_root
@pytest.mark.parametrize("is_link", [False, True])
def test_a_cache_that_another_user_made_is_left_alone(tmp_path, is_link):
    entry("theirs")
    theirs = tmp_path / "fleetserve"
    if is_link:
        theirs.symlink_to(theirs.rename(tmp_path / "elsewhere"))
    os.lchown(theirs, STRANGER, STRANGER)
    assert (entry("ours") / "out").read_text() == "ours"
    os.chown(tmp_path / "fleetserve-0", STRANGER, STRANGER)
    with pytest.raises(PermissionError, match="another user"):
        entry("ours")


@as_root
def test_an_entry_that_another_user_left_is_refused_unless_the_file_system_renames_users(
    monkeypatch,
):
    os.chown(entry("theirs"), STRANGER, STRANGER)
    with pytest.raises(PermissionError, match="another user"):
        entry("ours")
    monkeypatch.setattr(folders, "_owner_of_new_files", lambda _: STRANGER)
    assert (entry("ours") / "out").read_text() == "theirs"
