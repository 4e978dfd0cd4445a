import gc
import os
import signal
import sys
import tempfile

import pytest

pytest_plugins = ["tests.support.lanes", "tests.support.model_fixtures", "tests.support.store"]


def pytest_configure(config):
    """Keep the tests' conversions, exports, stores and logs out of the user's folders."""
    for variable in ("HF_ASSETS_CACHE", "XDG_STATE_HOME"):
        folder = tempfile.TemporaryDirectory(prefix="fleetserve-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[variable] = folder.name


def pytest_sessionstart():
    """A shell's background job ignores Ctrl-C, and so would each command that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Loading a model collects garbage, which need not scan all that the tests have imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def own_state_home(tmp_path_factory):
    """So that a fleet on a bare LocalRay does not open the store of another file's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def torch_threads():
    """Loading a model may lower them, which would slow every later test."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    yield
    if torch:
        torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_default_ray(monkeypatch):
    """Serve starts a Ray if it finds none, and that one's defaults contact outside addresses."""
    if ray := sys.modules.get("ray"):
        monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("start Ray through LocalRay"))


@pytest.fixture(scope="module")
def fleet(shared_fleet):
    """One real fleet with a model of each kind, shared by the tests that do it no harm."""
    from tests.support.models import GPT2, MINILM, SMOL
    from tests.support.speech import SST2, WHISPER

    models = {
        "chat": {"kind": "chat", "source": SMOL, "max_context": 2048},
        "reranker": {"kind": "reranker", "source": MINILM},
        "action": {"kind": "action", "source": SMOL},
        "sumobot": {"kind": "action", "source": "builtin:sumobot"},
        "gpt": {"kind": "gpt", "source": GPT2},
        "embedder": {
            "kind": "embedding",
            "source": "sentence-transformers/all-MiniLM-L6-v2",
            "aliases": ["text-embedding-3-small"],
        },
        "classifier": {"kind": "classifier", "source": SST2},
        "whisper": {"kind": "transcription", "source": WHISPER, "aliases": ["whisper-1"]},
    }
    return shared_fleet.start(models)
