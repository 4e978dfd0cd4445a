"""A folder with the parts of a split GGUF file and a projector plans and runs as the whole file."""

import gguf

from deployments import LLM
from deployments.sizing.model_shape import read_shape
from tests.support.gguf_files import converted, save_model
from tests.support.planning import spec


def write_split(whole, folder):
    folder.mkdir()
    reader = gguf.GGUFReader(whole)
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=8)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "mmproj-f16.gguf").write_bytes(b"GGUF")
    return folder


def test_parts_equal_the_whole(tmp_path):
    save_model(tmp_path)
    whole = converted(tmp_path)
    parts = write_split(whole, tmp_path / "parts")
    assert len(list(parts.glob("m-*-of-*.gguf"))) == 3
    assert read_shape(spec(parts)) == read_shape(spec(whole))
    replies = []
    for source in (whole, parts):
        with LLM(source, device="cpu") as llm:
            replies.append(llm.generate("Hello", max_tokens=8, temperature=0).text)
    assert replies[0] == replies[1] != ""
