"""An adapter that fits its base model, and the reading of its factors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deployments.adapters.layout import Layout, Update
from deployments.errors import LoadError
from deployments.files.float_tensors import Floats, FloatTensors
from deployments.files.tensor_headers import Header
from deployments.models.description import Matrix
from deployments.sizing.model_sampling import ModelDefaults


class Factors(NamedTuple):
    """A matrix's output gains scale × b a x."""

    matrix: Matrix
    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class OwnText:
    """What an adapter's files say of its prompts and replies, in place of the base model's."""

    chat_template: str | Mapping[str, str] | None = None
    template_tokens: Mapping[str, str] = field(default_factory=dict)
    eos_ids: frozenset[int] = frozenset()
    defaults: ModelDefaults | None = None

    @classmethod
    def of(cls, files: Mapping[str, Any], defaults: ModelDefaults | None) -> "OwnText":
        """Raises TypeError, KeyError or ValueError for a value of another form."""
        tokenizer = files.get("tokenizer_config.json", {})
        template = files.get("chat_template.jinja") or tokenizer.get("chat_template")
        if template and not isinstance(template, str):
            template = {each["name"]: str(each["template"]) for each in template}
        named = {key: tokenizer[key] for key in ("bos_token", "eos_token") if tokenizer.get(key)}
        tokens = {k: v if isinstance(v, str) else str(v["content"]) for k, v in named.items()}
        ends = files.get("generation_config.json", {}).get("eos_token_id")
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        return cls(template, tokens, frozenset(map(int, ends)), defaults)


@dataclass(frozen=True)
class Lora:
    file: Path
    header: Header
    layout: Layout
    text: OwnText

    @property
    def is_bfloat16(self) -> bool:
        names = (name for each in self.layout.updates for name in (each.a, each.b))
        return all(self.header.tensors[name].dtype == "BF16" for name in names)

    def ranks(self) -> Iterator[tuple[Matrix, int]]:
        """In the order of `factors`."""
        return ((p.matrix, each.rank) for each in self.layout.updates for p in each.module.parts)

    def stored(self) -> Iterator[tuple[Update, Floats, Floats]]:
        """Each module's A and B, as peft shapes them. Raises LoadError."""
        with FloatTensors(self.file, self.header) as tensors:
            for update in self.layout.updates:
                a, b = tensors.read(update.a), tensors.read(update.b)
                if not (np.isfinite(a).all() and np.isfinite(b).all()):
                    raise LoadError(f"its {update.name} has values that are not finite")
                yield update, a, b

    def factors(self) -> Iterator[Factors]:
        """The same for each matrix of the description. It reads one module at a time."""
        for update, a, b in self.stored():
            rank, experts = update.rank, update.module.experts
            for part in update.module.parts:
                own_a = a[part.expert * rank : (part.expert + 1) * rank]
                own_b = b[_index(part.rows), part.expert :: experts]
                yield Factors(part.matrix, own_a, own_b, update.scale)


def _index(rows: range | tuple[int, ...]) -> slice | list[int]:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
