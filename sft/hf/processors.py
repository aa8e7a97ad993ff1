"""Image processors: how a model resizes an image into tiles, and which tokens stand for them. Loads no JAX.

Each gives the pixels and the text that transformers' processor of the same model gives with its Pillow backend.
"""

import abc
import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from sft.config.presets import find_preset
from sft.config.schema import ModelKeys
from sft.errors import UserError
from sft.hf.hub import Repository

IMAGE_PROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
SEEING_MODELS = "SmolVLM, Gemma 3 (4B and up) and Qwen3.5"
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


PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3Processor,
    "gemma3": Gemma3Processor,
    "qwen3_5": Qwen3Processor,
    "qwen3_5_moe": Qwen3Processor,
}


def load_processor(keys: ModelKeys, tokenizer: Any) -> ImageProcessor | None:
    """None for a model that takes no images here."""
    if (preset := find_preset(keys.model)) and keys.weights == "random":
        return None  # A preset's shape is that of its text model.
    repository = Repository.of_model(keys)
    config = (repository.read_json("config.json") if not preset or preset.repo else None) or {}
    if (kind := PROCESSORS.get(config.get("model_type", ""))) is None:
        return None

    def token_text(token: int) -> str:
        if token not in tokenizer.added_tokens_decoder:
            raise UserError(
                f"{repository.setting} marks images with token {token}, which is no special token of its tokenizer. "
                "Set tokenizer_path to the model's own."
            )
        return tokenizer.convert_ids_to_tokens(token)

    # An adapter that was trained on images comes with the processor that it was trained with.
    adapter = keys.lora.lora_restore_path
    published = adapter and _read_settings(Repository.find("lora.lora_restore_path", adapter, None, repository.token))
    processor = kind(config, published or _read_settings(repository), functools.cache(token_text), keys.max_image_size)
    processor.check(repository.setting)
    return processor


def _read_settings(repository: Repository) -> dict[str, Any]:
    """transformers 5 saves them inside the whole processor's file, and prefers those."""
    nested = (repository.read_json(PROCESSOR_FILE) or {}).get("image_processor")
    return nested or repository.read_json(IMAGE_PROCESSOR_FILE) or {}
