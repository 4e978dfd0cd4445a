import pytest

from tests.planning.fleets import CONFIGS, write_model


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The folder of each model in CONFIGS."""
    root = tmp_path_factory.mktemp("shelf")
    return {name: write_model(root / name, config) for name, config in CONFIGS.items()}
