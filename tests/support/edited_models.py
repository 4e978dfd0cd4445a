"""Changes to the files of a saved model."""

import json

from safetensors.torch import load_file, save_file


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def edit_tensors(path, changes):
    """Adds or replaces tensors. None removes one."""
    tensors = load_file(path) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    path.unlink()  # a loaded model may still map it
    save_file(kept, path, {"format": "pt"})
