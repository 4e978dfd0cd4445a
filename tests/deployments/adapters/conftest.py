import pytest
from transformers import AutoModelForCausalLM

from tests.support.gguf_files import save_model


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """A tiny chat model, which knows its folder."""
    save_model(folder := tmp_path_factory.mktemp("base"), eos_token_id=None)
    return AutoModelForCausalLM.from_pretrained(folder).eval()
