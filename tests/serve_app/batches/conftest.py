import pytest

from serve_app.batches import patient_store, run, sending, worker
from tests.support.store import opened


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(worker, "POLL_PERIOD_S", 0.05)
    monkeypatch.setattr(run, "SAVE_PERIOD_S", 0.02)
    monkeypatch.setattr(sending, "FIRST_PAUSE_S", 0.01)
    for module in (run, patient_store):
        monkeypatch.setattr(module, "RETRY_PERIOD_S", 0.02)


@pytest.fixture
async def sqlite(tmp_path):
    """For a test in which the kind of database plays no part."""
    async with opened(tmp_path / "store") as store:
        yield store


@pytest.fixture
def keys(tmp_path):
    """A keys file, for `api_keys_file`."""
    path = tmp_path / "keys"
    path.write_text("ann: sk-4f1d9c0b7a\nbob: sk-83e5a27c6d\n")
    return path
