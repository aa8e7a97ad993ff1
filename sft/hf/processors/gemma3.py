"""Gemma 3's image processor."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from PIL.Image import Image

from sft.errors import UserError
from sft.hf.processors.base import SIGLIP_DEFAULTS, Grid, ImageProcessor, Size


class Gemma3Processor(ImageProcessor):
    """Stretches every image to one square tile."""

    TYPE = "Gemma3ImageProcessor"
    VISION_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    DEFAULTS: ClassVar = {"resample": 2}

    @property
    def merge(self) -> int:
        return self.vision["image_size"] // self.patch // self._tokens_per_side

    @property
    def soft_token(self) -> int:
        return self.config.get("image_token_index", 262144)

    @property
    def placeholder(self) -> str:
        return self.token_text(self.config.get("boi_token_index", 255999))

    def text(self, size: Size) -> str:
        end = self.token_text(self.config.get("eoi_token_index", 256000))
        return f"\n\n{self.placeholder}{self.token_text(self.soft_token)}{end}\n\n"

    def grids(self, size: Size) -> list[Grid]:
        return [(self._tokens_per_side, self._tokens_per_side)]

    def tiles(self, image: Image) -> list[Image]:
        return [self._resized(image, (self.vision["image_size"],) * 2)]

    def default_size(self, sizes: Sequence[Size]) -> int:
        return self.vision["image_size"]

    def check(self, where: str) -> None:
        super().check(where)
        if (self.max_image_size or math.inf) < (side := self.vision["image_size"]):
            raise UserError(f"max_image_size={self.max_image_size}: {where} takes every image at {side}. Leave it out.")

    def _size_settings(self) -> dict[str, Any]:
        return {"size": dict.fromkeys(("height", "width"), self.vision["image_size"])}

    @property
    def _tokens_per_side(self) -> int:
        return math.isqrt(self.config.get("mm_tokens_per_image", 256))
