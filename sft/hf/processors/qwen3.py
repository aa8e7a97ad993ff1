"""Qwen3.5's image processor."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from PIL.Image import Image

from sft.errors import UserError
from sft.hf.processors.base import Grid, ImageProcessor, Size


class Qwen3Processor(ImageProcessor):
    """Keeps an image's shape, in one tile. transformers can bound only its area, so `max_image_size` bounds that."""

    TYPE = "Qwen2VLImageProcessor"
    VISION_DEFAULTS: ClassVar = {
        **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 3584},
        **{"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304},
        **{"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2},
    }
    DEFAULTS: ClassVar = {
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    # The published bound would make some 12,000 tokens of a phone's photo.
    USUAL_SIZE = 1024

    @property
    def merge(self) -> int:
        return self.vision["spatial_merge_size"]

    @property
    def soft_token(self) -> int:
        return self.config.get("image_token_id", 248056)

    @property
    def template_text(self) -> str:
        start, end = self.config.get("vision_start_token_id", 248053), self.config.get("vision_end_token_id", 248054)
        return self.token_text(start) + self.placeholder + self.token_text(end)

    def text(self, size: Size) -> str:
        return self.placeholder

    def grids(self, size: Size) -> list[Grid]:
        side, (width, height), bounds = self.patch * self.merge, size, self.settings["size"]
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > bounds["longest_edge"]:
            scale = math.sqrt(height * width / bounds["longest_edge"])
            rows, columns = (max(1, math.floor(length / scale / side)) for length in (height, width))
        elif rows * columns * side**2 < bounds["shortest_edge"]:
            scale = math.sqrt(bounds["shortest_edge"] / (height * width))
            rows, columns = (math.ceil(length * scale / side) for length in (height, width))
        return [(rows, columns)]

    def tiles(self, image: Image) -> list[Image]:
        (rows, columns), side = self.grids(image.size)[0], self.patch * self.merge
        return [self._resized(image, (columns * side, rows * side))]

    def default_size(self, sizes: Sequence[Size]) -> int:
        return min(math.isqrt(self._published_areas[1]), self.USUAL_SIZE)

    def check(self, where: str) -> None:
        if (self.max_image_size or math.inf) < (side := self.patch * self.merge):
            raise UserError(f"max_image_size={self.max_image_size}: one token of {where} takes {side} pixels a side.")

    def _size_settings(self) -> dict[str, Any]:
        least, most = self._published_areas
        if self.max_image_size not in (None, math.isqrt(most)):
            most = (self.max_image_size or 0) ** 2
        least = min(least, most)
        patches = {"patch_size": self.patch, "merge_size": self.merge}
        patches["temporal_patch_size"] = self.vision["temporal_patch_size"]
        return patches | {
            "size": {"shortest_edge": least, "longest_edge": most},
            "min_pixels": least,
            "max_pixels": most,
        }

    @property
    def _published_areas(self) -> tuple[int, int]:
        given = self._given
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280} | given.get("size", {})
        return given.get("min_pixels", size["shortest_edge"]), given.get("max_pixels", size["longest_edge"])
