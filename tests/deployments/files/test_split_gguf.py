"""A folder with the parts of a split GGUF file and a projector plans and runs as the whole file."""

from deployments import LLM
from deployments.sizing.model_shape import read_shape
from tests.support.gguf_files import converted, save_model, split_in_parts
from tests.support.planning import spec


def test_parts_equal_the_whole(tmp_path):
    save_model(tmp_path)
    whole = converted(tmp_path)
    parts = split_in_parts(whole, tmp_path / "parts").parent
    (parts / "mmproj-f16.gguf").write_bytes(b"GGUF")
    assert len(list(parts.glob("model-*-of-*.gguf"))) == 3
    assert read_shape(spec(parts)) == read_shape(spec(whole))
    replies = []
    for source in (whole, parts):
        with LLM(source, device="cpu") as llm:
            replies.append(llm.generate("Hello", max_tokens=8, temperature=0).text)
    assert replies[0] == replies[1] != ""
