import pytest


@pytest.fixture(scope="module", autouse=True)
def exports(tmp_path_factory):
    """An empty cache, so that every run exports afresh and leaves nothing behind."""
    folder = tmp_path_factory.mktemp("assets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(folder))
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(folder))
        yield folder
