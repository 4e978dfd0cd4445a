import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from deployments.backends.llama.model import LlamaModel
from deployments.backends.llama.tokenizer import LlamaTokenizer
from deployments.tokenization.hf import HfTokenizer
from tests.support.gguf_files import converted, save_model
from tests.support.reply_formats import MARKERS
from tests.support.tiny_tokenizers import save_byte_level


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """Models spell the think and tool markers out, or have added tokens for them, or special."""
    made = {}
    for markers in ("spelled", "added", "special"):
        folder = tmp_path_factory.mktemp(markers)
        save_model(folder, vocab_size=576)
        save_byte_level(folder)
        if markers == "spelled":
            file = folder / "tokenizer.json"
            file.write_text(file.read_text().replace("<tool_call>", "<unused>"))
        else:
            original = AutoTokenizer.from_pretrained(folder)
            special = markers == "special"
            added = [AddedToken(text, special=special) for text in MARKERS]
            original.add_tokens(added, special_tokens=special)
            original.save_pretrained(folder)
        made[f"hf-{markers}"] = HfTokenizer.load(folder)
        made[f"gguf-{markers}"] = LlamaTokenizer(LlamaModel(converted(folder), "cpu"))
    return made


@pytest.fixture(
    params=[f"{file}-{how}" for file in ("hf", "gguf") for how in ("spelled", "added", "special")]
)
def tokenizer(request, tokenizers):
    return tokenizers[request.param]
