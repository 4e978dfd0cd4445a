"""Merges a PEFT adapter into its base model's weights, so that serving it costs nothing extra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from torch import Tensor, nn

from deployments.sizing.model_config import TOWER


def merge_adapter(model: Any, adapter: Path) -> Any:
    """Raises ValueError for an adapter that was made for another model."""
    _fit_embeddings(model, load_peft_weights(str(adapter), device="cpu"))
    wrapped = PeftModel(model, PeftConfig.from_pretrained(str(adapter)))
    report = wrapped.load_adapter(str(adapter), "default", strict_adapter_check="ignore")
    unused = [name for name in report.unexpected_keys if not TOWER.search(name)]
    if odd := [*report.missing_keys, *unused]:
        raise ValueError(f"the adapter does not fit its base model in {len(odd)} weights: {odd[0]}")
    _untie_adapted_head(model)
    return wrapped.merge_and_unload()


def is_for_multimodal_class(adapter: Path) -> bool:
    """An adapter for a multimodal checkpoint may have been trained on its causal LM class."""
    names = load_peft_weights(str(adapter), device="cpu")
    return not any(name.startswith("base_model.model.model.layers.") for name in names)


def _fit_embeddings(model: Any, weights: Mapping[str, Tensor]) -> None:
    """An adapter that adds tokens brings a longer embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, weight in weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _untie_adapted_head(model: Any) -> None:
    """Merging into a tied weight would change the embedding and the head alike."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or not any(hasattr(end, "base_layer") for end in ends):
        return
    embedding, head = (getattr(end, "base_layer", end) for end in ends)
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
