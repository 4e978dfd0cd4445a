"""Tiny GGUF files: converted from transformers, or written directly with random weights."""

import gguf
import numpy as np
import torch

from deployments.backends.llama.convert import convert
from deployments.backends.llama.generate import LlamaRunner
from deployments.backends.llama.model import LlamaModel
from deployments.files.sources import Source
from tests.support.models import cpu_share, tiny_model
from tests.support.runner_suite import KV_TOKENS, SLOTS
from tests.support.tiny_tokenizers import VOCAB_SIZE, save_byte_level

WIDTH, HEAD = 64, 16
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_ATTENTION = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
_EVERY_LAYER = {f"ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")} | {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
}
_GEMMA_LAYER = _ATTENTION | {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
_CONVOLUTION = {
    "shortconv.conv": (WIDTH, 3),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
_LAYERS = {
    "gemma2": [_GEMMA_LAYER, _GEMMA_LAYER],  # the first has a sliding window
    "lfm2": [_CONVOLUTION, _ATTENTION | {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}],
}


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


def write_random(path, architecture, tokens=("<unk>", "<s>", "</s>", *BYTE_TOKENS)):
    """A file of an architecture that the converter does not write, as others' tools would."""
    layers, is_gemma = _LAYERS[architecture], architecture == "gemma2"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(512)
    writer.add_block_count(len(layers))
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(WIDTH // HEAD)
    writer.add_head_count_kv([WIDTH // HEAD * ("attn_q" in layer) for layer in layers])
    writer.add_layer_norm_rms_eps(1e-5)
    if is_gemma:
        writer.add_sliding_window(8)
    else:
        writer.add_shortconv_l_cache(3)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6 if token in BYTE_TOKENS else 1 for token in tokens[3:]])
    shapes = {"token_embd": (len(tokens), WIDTH)}
    shapes["output_norm" if is_gemma else "token_embd_norm"] = (WIDTH,)
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (layer | _EVERY_LAYER).items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(len(shape) == 1, 0.1, shape)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    write_all(writer)
    return path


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
