"""Tiny GGUF files: converted from transformers, or written directly with random weights."""

import ctypes
import re
from itertools import cycle

import gguf
import llama_cpp
import numpy as np
import torch

from deployments.backends.llama.convert import convert
from deployments.backends.llama.generate import LlamaRunner
from deployments.backends.llama.model import LlamaModel
from deployments.files.sources import Source
from tests.support.gguf_architectures import layouts
from tests.support.models import cpu_share, tiny_model
from tests.support.runner_suite import KV_TOKENS, SLOTS
from tests.support.tiny_tokenizers import VOCAB_SIZE, save_byte_level

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ("<unk>", "<s>", "</s>", *BYTE_TOKENS)
_STAYS_F32 = re.compile(r"\.bias|gate_inp|position_embd")


def save_model(folder, model_type="llama", dtype=torch.float32, **overrides):
    """Saves a tiny model in several shards, with a tokenizer. Returns it in float32."""
    model = tiny_model(model_type, **{"vocab_size": VOCAB_SIZE} | overrides)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and norms start as constants, which hides a mix-up
            weight.data += 0.2 * torch.randn_like(weight)
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder, max_shard_size="100KB")
    save_byte_level(folder)
    return model.float()


def converted(folder, quantization="f32"):
    convert(Source(folder), folder / f"{quantization}.gguf", quantization)
    return folder / f"{quantization}.gguf"


def open_runner(path, **share):
    sizes = {"max_concurrency": SLOTS, "kv_tokens": KV_TOKENS, "threads": 1} | share
    return LlamaRunner(LlamaModel(path, "cpu"), cpu_share("llama_cpp", **sizes))


def write_random(path, name, tokens=TOKENS, width=64, keys=None, shapes=None, types=(), **options):
    """A file with one of the `layouts`, as others' tools would write it.

    `keys` and `shapes` add to the layout's, or with None remove. Its matrices take `types` in turn.
    """
    layout = layouts(width, len(tokens))[name]
    writer = gguf.GGUFWriter(path, layout.architecture, **options)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_K_M" if types else "ALL_F32"])
    for key, value in (layout.keys | (keys or {})).items():
        is_general = key.startswith(("general.", "tokenizer.", "prism."))
        kind = None if value is None else gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
        if kind is not None:
            writer.add_key_value(key if is_general else f"{writer.arch}.{key}", value, kind)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6 if token in BYTE_TOKENS else 1 for token in tokens[3:]])
    usual = dict(layout.others)
    for index, layer in enumerate(layout.layers):
        usual |= {f"blk.{index}.{role}": shape for role, shape in layer.items()}
    rng, turns = np.random.default_rng(0), cycle(types)
    for role, shape in (usual | (shapes or {})).items():
        if shape is None:
            continue
        values, kind = _random_values(rng, role, shape), None
        if types and len(shape) > 1 and shape[-1] % 256 == 0 and not _STAYS_F32.search(role):
            kind = gguf.GGMLQuantizationType[next(turns)]
            values = _quantized(values, kind)
        suffix = "" if role.endswith((".bias", ".scale", ".ssm_a")) else ".weight"
        writer.add_tensor(role + suffix, values, raw_dtype=kind)
    write_all(writer)
    return path


def _random_values(rng, role, shape):
    if role.startswith("rope_"):
        return rng.uniform(1, 4, shape).astype(np.float32)
    values = rng.standard_normal(shape, np.float32)
    if role.endswith((".bias", "gate_inp_shexp")):
        return 0.1 * values
    if len(shape) > 1:
        return values * 0.8 * shape[-1] ** -0.5
    return (1 + 0.1 * values) * (-1 if role.endswith("ssm_a") else 1)


def _quantized(values, kind):
    """By llama.cpp, since the `gguf` package writes no K-quants."""
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (values, blocks))
    counts = map(ctypes.c_int64, (0, values.size // values.shape[-1], values.shape[-1]))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(int(kind), *pointers, *counts, None)
    return blocks


def writer_like(reader, path, **options):
    """A writer with the reader's metadata, and no tensors yet."""
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **options)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    return writer


def write_all(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def split_in_parts(path, folder):
    """Writes the model in parts of 8 tensors, and returns the first."""
    reader = gguf.GGUFReader(path)
    folder.mkdir()
    writer = writer_like(reader, folder / "model.gguf", split_max_tensors=8)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    write_all(writer)
    return min(folder.iterdir())
