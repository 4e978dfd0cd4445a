"""Orders and groups the tests, so that `make` can run them in two lanes of one fleet each.

The tests of the shared fleet run together, and it stops after them. Each other file stays whole
and in order, in one lane. Those that start a fleet go first, so that the lanes end on short ones.
"""

from contextlib import ExitStack

import pytest

_LAUNCHERS = {"Launched", "LocalRay", "running_fleet"}
_SHARED = pytest.StashKey()


class SharedFleet:
    def __init__(self):
        self._held, self._running = ExitStack(), None

    def start(self, models):
        """Unless it runs already."""
        from tests.support.fleet import running_fleet

        self._running = self._running or self._held.enter_context(running_fleet(models))
        return self._running

    def stop(self):
        self._running = None
        self._held.close()


def pytest_configure(config):
    config.stash[_SHARED] = shared = SharedFleet()
    config.add_cleanup(shared.stop)


@pytest.fixture(scope="session")
def shared_fleet(pytestconfig):
    return pytestconfig.stash[_SHARED]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (not _shares_fleet(item), _LAUNCHERS.isdisjoint(vars(item.module))))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group = "shared fleet" if _shares_fleet(item) else item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem and nextitem.module is not item.module and not _shares_fleet(nextitem):
            item.config.stash[_SHARED].stop()


def _shares_fleet(item):
    return "shared_fleet" in item.fixturenames
