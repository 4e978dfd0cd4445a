"""Each family's way with an image: its size, its tokens, and its pixels as patches.

The size and the tokens follow from the header alone. The pixels go through the family's Pillow
processor from transformers, after the first resize that it would make itself: made here, that
spares three copies of a large photo. They stay bytes until the tower scales them.

No torch runs here: it would give the decoding thread an OpenMP team, and slow the engine's.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from deployments.files.transformers_catalog import config_defaults
from deployments.models.description import Inexact
from deployments.models.tower import Tower

logger = logging.getLogger(__name__)

Patches = NDArray[np.uint8]

_MOST_RATIO = 200  # Qwen's processor refuses a longer image


@dataclass(frozen=True)
class Geometry:
    height: int  # after the first resize
    width: int
    grid: tuple[int, int]  # the rows and columns of tokens in each tile
    tiling: tuple[int, int] = (0, 0)  # the rows and columns of tiles, besides the whole image's

    @property
    def tiles(self) -> int:
        return 1 + math.prod(self.tiling)

    @property
    def tokens(self) -> int:
        return self.tiles * math.prod(self.grid)


def within_ratio(first: int, second: int) -> tuple[int, int]:
    """The sides of an image, once a very long one is stretched across."""
    least = math.ceil(max(first, second) / _MOST_RATIO)
    return max(first, least), max(second, least)


class Processor(ABC):
    framing: tuple[str, ...] = ()  # the other tokens that its text has
    has_grid_positions = attends_both_ways = False

    def __init__(
        self, tower: Tower, folder: Path, config: Mapping[str, Any], name_of: Callable[[int], str]
    ) -> None:
        """`config` is the model's, and `name_of` gives a token's text."""
        name = tower.processor
        self._code = import_module(f"transformers.models.{name}.image_processing_pil_{name}")
        own_class = getattr(self._code, f"{_PROCESSORS[name][0]}ImageProcessorPil")
        self._own = own = own_class.from_pretrained(folder)
        self._tower, self._token_pixels = tower, tower.patch_pixels * tower.merge
        self._config, self._name_of = config, name_of
        self.token = name_of(tower.token_id)
        self.scale = own.rescale_factor if own.do_rescale else 1
        self.mean = own.image_mean if own.do_normalize else 0
        self.std = own.image_std if own.do_normalize else 1

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return self.token

    @abstractmethod
    def geometry(self, height: int, width: int) -> Geometry: ...

    @abstractmethod
    def text(self, geometry: Geometry) -> str:
        """What takes the placeholder's place."""

    def patches(self, picture: PIL.Image.Image, geometry: Geometry) -> Patches:
        """[tiles, patches, channels × pixels × pixels]. A token's patches are neighbours."""
        (rows, columns), merge, side = geometry.grid, self._tower.merge, self._tower.patch_pixels
        pixels = self._process(picture, geometry)
        pixels = pixels[..., : rows * self._token_pixels, : columns * self._token_pixels]
        cut = pixels.reshape(geometry.tiles, 3, rows, merge, side, columns, merge, side)
        return cut.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(geometry.tiles, -1, 3 * side**2)

    def _process(self, picture: PIL.Image.Image, geometry: Geometry, **options: Any) -> Any:
        resized = picture.resize((geometry.width, geometry.height), self._own.resample)
        steps = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), False)
        return np.asarray(self._own(resized, **steps, **options)["pixel_values"], np.uint8)


class _SmolVlm(Processor):
    """Square tiles of a large image, and then the whole image as one more."""

    framing = (
        *("<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    )

    def geometry(self, height: int, width: int) -> Geometry:
        longest, tile = self._own.size["longest_edge"], self._own.max_image_size["longest_edge"]
        shape = np.empty((0, height, width))
        height, width = self._code.get_resize_output_image_size(shape, longest)
        along, ratio = math.ceil(max(height, width) / tile), width / height
        short = int(along * tile / ratio) if width >= height else int(along * tile * ratio)
        across = max(1, math.ceil(short / tile))
        tiling = (across, along) if width >= height else (along, across)
        is_split = self._own.do_image_splitting and along > 1
        return Geometry(
            height, width, (tile // self._token_pixels,) * 2, tiling if is_split else (0, 0)
        )

    def text(self, geometry: Geometry) -> str:
        (around, whole), tile = self.framing[:2], self.token * math.prod(geometry.grid)
        rows, columns = (range(1, count + 1) for count in geometry.tiling)
        lines = ["".join(f"{around}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        return "".join(lines) + "\n" * bool(lines) + f"{around}{whole}{tile}{around}"

    def _process(self, picture: PIL.Image.Image, geometry: Geometry, **options: Any) -> Any:
        return super()._process(picture, geometry, do_pad=False)


class _Qwen(Processor):
    has_grid_positions = True

    def geometry(self, height: int, width: int) -> Geometry:
        limits = self._token_pixels, self._own.size["shortest_edge"], self._own.size["longest_edge"]
        height, width = self._code.smart_resize(*within_ratio(height, width), *limits)
        return Geometry(height, width, (height // limits[0], width // limits[0]))

    def text(self, geometry: Geometry) -> str:
        return self.token * geometry.tokens

    def patches(self, picture: PIL.Image.Image, geometry: Geometry) -> Patches:
        return self._process(picture, geometry, temporal_patch_size=1)[None]


class _Gemma(Processor):
    attends_both_ways = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config, usual = self._config, config_defaults("gemma3")
        keys = ((f"{each}_token_id", f"{each}_token_index") for each in ("boi", "eoi"))
        ids = (config.get(alias) or config.get(key) or usual[key] for alias, key in keys)
        self.framing = tuple(map(self._name_of, ids))

    @property
    def placeholder(self) -> str:
        return self.framing[0]

    def geometry(self, height: int, width: int) -> Geometry:
        side = self._own.size["height"]
        return Geometry(side, side, (side // self._token_pixels,) * 2)

    def text(self, geometry: Geometry) -> str:
        return f"\n\n{self.framing[0]}{self.token * geometry.tokens}{self.framing[1]}\n\n"

    def _process(self, picture: PIL.Image.Image, geometry: Geometry, **options: Any) -> Any:
        return super()._process(picture, geometry, do_pan_and_scan=False)


class _Pixtral(Processor):
    framing = "[IMG_BREAK]", "[IMG_END]"

    def geometry(self, height: int, width: int) -> Geometry:
        shape, step = np.empty((0, height, width)), self._token_pixels
        limits = self._own.size["longest_edge"], step, "channels_first"
        size = self._code.get_resize_output_image_size(shape, *limits)
        height, width = (max(step, each) for each in size)  # a very long image would get no row
        return Geometry(height, width, (height // step, width // step))

    def text(self, geometry: Geometry) -> str:
        (rows, columns), (line_break, end) = geometry.grid, self.framing
        return line_break.join([self.token * columns] * rows) + end


_PROCESSORS: dict[str, tuple[str, type[Processor]]] = {  # with the name that transformers uses
    "idefics3": ("Idefics3", _SmolVlm),
    "smolvlm": ("SmolVLM", _SmolVlm),
    "qwen2_vl": ("Qwen2VL", _Qwen),
    "gemma3": ("Gemma3", _Gemma),
    "pixtral": ("Pixtral", _Pixtral),
}


def load_processor(
    tower: Tower, folder: Path, config: Mapping[str, Any], name_of: Callable[[int], str]
) -> Processor:
    """Raises Inexact unless it can take a sample picture."""
    try:
        processor = _PROCESSORS[tower.processor][1](tower, folder, config, name_of)
        processor.patches(PIL.Image.new("RGB", (200, 10)), processor.geometry(10, 200))
    except Exception as error:  # of any type, for settings that transformers does not expect
        logger.warning("The image processor failed", exc_info=True)
        raise Inexact(f"its image processor fails ({type(error).__name__})") from error
    return processor
