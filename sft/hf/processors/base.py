"""Image processors: how a model resizes an image into tiles, and which tokens stand for them. Loads no JAX.

Each gives the pixels and the text that transformers' processor of the same model gives with its Pillow backend.
"""

import abc
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sft.errors import UserError

Size = tuple[int, int]
"""Width and height, in pixels."""
Grid = tuple[int, int]
"""A tile's rows and columns of tokens."""

USUAL_SETTINGS = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
USUAL_SETTINGS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIGLIP_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
SIGLIP_DEFAULTS |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


@dataclass(frozen=True, eq=False)
class ImageProcessor(abc.ABC):
    """A tile is what the vision tower takes at once. Each square of `merge` x `merge` patches gives a token."""

    config: Mapping[str, Any]
    """The model's `config.json`."""
    published: Mapping[str, Any] = field(default_factory=dict)
    """The image processor's keys, as the model's files have them."""
    token_text: Callable[[int], str] = str
    max_image_size: int | None = None
    """None follows `published`."""

    TYPE: ClassVar[str]
    VISION_DEFAULTS: ClassVar[Mapping[str, Any]]
    DEFAULTS: ClassVar[Mapping[str, Any]]

    @property
    def vision(self) -> dict[str, Any]:
        return {**self.VISION_DEFAULTS, **(self.config.get("vision_config") or {})}

    @property
    def patch(self) -> int:
        return self.vision["patch_size"]

    @property
    @abc.abstractmethod
    def merge(self) -> int: ...

    @property
    @abc.abstractmethod
    def soft_token(self) -> int:
        """The id of the token whose embedding a tile's features replace."""

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image, and that `text` replaces."""
        return self.token_text(self.soft_token)

    @property
    def template_text(self) -> str:
        """All that the model's own template writes for an image."""
        return self.placeholder

    @abc.abstractmethod
    def text(self, size: Size) -> str:
        """What stands for an image, with one soft token for each tile."""

    @abc.abstractmethod
    def grids(self, size: Size) -> list[Grid]: ...

    @abc.abstractmethod
    def tiles(self, image: Image) -> list[Image]: ...

    @abc.abstractmethod
    def default_size(self, sizes: Sequence[Size]) -> int:
        """`max_image_size` for data with images of these sizes. With none, it is the smallest that data may get."""

    @abc.abstractmethod
    def _size_settings(self) -> dict[str, Any]:
        """The keys that make transformers' processor resize as this one does."""

    def check(self, where: str) -> None:
        """Refuses settings that would not be followed exactly."""
        if not self.merge or self.vision["image_size"] // self.patch % self.merge:
            raise UserError(f"{where}: the patches of an image do not divide evenly among its tokens.")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The content of an export's image processor."""
        return {"image_processor_type": self.TYPE, **self._given, "do_resize": True, **self._size_settings()}

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.settings.items())).encode()).hexdigest()[:8]

    def pixels(self, tile: Image) -> np.ndarray:
        """The tower's input: for each token, its patches in reading order, each as [channel, y, x]."""
        values, settings, side = np.asarray(tile, np.float32), self.settings, self.patch * self.merge
        if settings["do_rescale"]:
            values = values * np.float32(settings["rescale_factor"])
        if settings["do_normalize"]:
            values = (values - np.array(settings["image_mean"], "f4")) / np.array(settings["image_std"], "f4")
        rows, columns = tile.height // side, tile.width // side
        squares = values[: rows * side, : columns * side].reshape(
            rows, self.merge, self.patch, columns, self.merge, -1, 3
        )
        return squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, -1)

    @property
    def _given(self) -> dict[str, Any]:
        return {**USUAL_SETTINGS, **self.DEFAULTS, **{key: x for key, x in self.published.items() if x is not None}}

    def _resized(self, image: Image, size: Size) -> Image:
        return image.resize(size, self.settings["resample"])
