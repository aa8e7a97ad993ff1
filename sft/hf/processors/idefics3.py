"""SmolVLM's image processor."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sft.errors import UserError
from sft.hf.processors.base import SIGLIP_DEFAULTS, Grid, ImageProcessor, Size


class Idefics3Processor(ImageProcessor):
    """Scales every image to one longest side, cuts it into square tiles, and adds one tile of the whole image."""

    TYPE = "Idefics3ImageProcessor"
    VISION_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    DEFAULTS: ClassVar = {"resample": 1, "do_image_splitting": True}
    LARGEST_SIZE = 4096
    # Of the data's images, only this share may be enlarged into more tiles than they fill.
    ENLARGED_SHARE = 0.1

    @property
    def merge(self) -> int:
        return self.config.get("scale_factor", 2)

    @property
    def soft_token(self) -> int:
        return self.config.get("image_token_id", 128257)

    def text(self, size: Size) -> str:
        border, (columns, rows) = "<fake_token_around_image>", self._split(size)
        lines = [
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{self.placeholder}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join([*lines, "\n" if lines else "", border, "<global-img>", self.placeholder, border])

    def grids(self, size: Size) -> list[Grid]:
        side = self._tile // self.patch // self.merge
        return [(side, side)] * (math.prod(self._split(size)) + 1)

    def tiles(self, image: Image) -> list[Image]:
        tile, (columns, rows) = self._tile, self._split(image.size)
        image = self._resized(image, self._scaled(image.size))
        if rows:
            image = self._resized(image, (columns * tile, rows * tile))
        corners = [(column * tile, row * tile) for row in range(rows) for column in range(columns)]
        return [*(image.crop((x, y, x + tile, y + tile)) for x, y in corners), self._resized(image, (tile, tile))]

    def default_size(self, sizes: Sequence[Size]) -> int:
        small = np.quantile([max(size) for size in sizes] or [0], self.ENLARGED_SHARE, method="lower")
        return min(max(1, int(small) // self._tile) * self._tile, self._published_size)

    def check(self, where: str) -> None:
        super().check(where)
        if self._given.get("max_image_size", {"longest_edge": self._tile}) != {"longest_edge": self._tile}:
            raise UserError(f"{where}: its processor's tiles must have the tower's image_size, {self._tile}.")
        if (self.max_image_size or 0) > self.LARGEST_SIZE:
            raise UserError(f"max_image_size={self.max_image_size}: this model takes at most {self.LARGEST_SIZE}.")

    def _size_settings(self) -> dict[str, Any]:
        longest = self.max_image_size or self._published_size
        return {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": self._tile}}

    @property
    def _tile(self) -> int:
        return self.vision["image_size"]

    @property
    def _published_size(self) -> int:
        return min(self._given.get("size", {}).get("longest_edge") or 4 * self._tile, self.LARGEST_SIZE)

    def _scaled(self, size: Size) -> Size:
        """The size with the processor's longest side. The other side is even."""
        longest, ratio = self.settings["size"]["longest_edge"], size[0] / size[1]
        other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
        other = max(other + other % 2, 1)
        return (longest, other) if ratio >= 1 else (other, longest)

    def _split(self, size: Size) -> tuple[int, int]:
        """The columns and rows of tiles, apart from the one of the whole image. Both are 0 if that is the only one."""
        width, height = self._scaled(size)
        along, ratio = math.ceil(max(width, height) / self._tile), width / height
        if along == 1 or not self.settings["do_image_splitting"]:
            return 0, 0
        other = int(along * self._tile / ratio) if ratio >= 1 else int(along * self._tile * ratio)
        across = max(1, math.ceil(other / self._tile))
        return (along, across) if ratio >= 1 else (across, along)
