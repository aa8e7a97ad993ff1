"""Images in a conversation, and the token ids that stand for them.

All tokens of one tile get one id beyond any vocabulary, which follows from the image's pixels. So whatever compares
ids, such as a trie or a cached prefix, shares equal images and tells others apart. The devices never see those ids.
"""

import base64
import functools
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL.Image import Image

from sft.hf.processors.base import ImageProcessor, Size
from sft.rendering.conversation import BadRow, Message

# Marks an image's place in a message's content. The message has the images themselves, in order, under `IMAGES`.
IMAGE_SLOT, IMAGES = "zqIMAGEqz", "images"
FIRST_TILE_ID = TILE_IDS = 2**30
THUMBNAIL_SIZE = 192


@dataclass(frozen=True)
class ImageFile:
    """An image that has been checked. Two are equal if a person would see the same pixels."""

    digest: str
    size: Size
    name: str = field(compare=False, repr=False)
    """Its path as the data has it, or how it was given."""
    open: Callable[[], Image] = field(compare=False, repr=False)
    """Decodes it again, upright and in RGB."""

    def thumbnail(self) -> str:
        """A small JPEG, in base64."""
        image, output = self.open(), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(output, "JPEG", quality=85)
        return base64.b64encode(output.getvalue()).decode()


@dataclass(frozen=True)
class Tile:
    image: ImageFile
    index: int
    """Among the tiles of its image."""
    rows: int
    columns: int
    processor: ImageProcessor = field(compare=False, repr=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def key(self) -> str:
        """Changes with anything that changes `pixels`."""
        return f"{self.image.digest}-{self.processor.digest}-{self.index}"

    def pixels(self) -> np.ndarray:
        """[tokens, values]: see `ImageProcessor.pixels`."""
        return self.processor.pixels(_cut(self.image, self.processor)[self.index])


Tiles = Mapping[int, Tile]
"""By their ids. Ids may be compared only if they come from one such table."""
NO_TILES: Tiles = {}


@functools.lru_cache(maxsize=8)
def _cut(image: ImageFile, processor: ImageProcessor) -> list[Image]:
    return processor.tiles(image.open())


def images_in(messages: Iterable[Message]) -> list[ImageFile]:
    """Those that the contents have a place for."""
    return [
        image
        for message in messages
        if IMAGES in message
        for image in message[IMAGES][: message["content"].count(IMAGE_SLOT)]
    ]


def as_parts(message: Message) -> Message:
    """The message with a list of typed parts as its content, as the templates of models that see take it."""
    first, *others = message["content"].split(IMAGE_SLOT) if IMAGES in message else [message["content"]]
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def with_image_text(text: str, images: Sequence[ImageFile], processor: ImageProcessor) -> str:
    """A template's text, with each image's own tokens in place of its placeholder."""
    first, *others = text.split(processor.placeholder)
    if len(others) != len(images):
        raise _miscounted(processor.placeholder, len(others) > len(images))
    return first + "".join(processor.text(image.size) + after for image, after in zip(images, others, strict=True))


def with_tile_ids(
    ids: np.ndarray, weights: np.ndarray, images: Sequence[ImageFile], processor: ImageProcessor, tiles: dict[int, Tile]
) -> tuple[np.ndarray, np.ndarray]:
    """Puts each tile's tokens in place of its one soft token, and adds the tile to `tiles`. No image is learned."""
    found = [Tile(x, index, *grid, processor) for x in images for index, grid in enumerate(processor.grids(x.size))]
    places = np.flatnonzero(ids == processor.soft_token)
    if len(places) != len(found):
        raise _miscounted(processor.token_text(processor.soft_token), len(places) > len(found))
    ids, weights, repeats = ids.copy(), weights.copy(), np.ones(len(ids), int)
    for number, (place, tile) in enumerate(zip(places, found, strict=True)):
        ids[place], repeats[place] = _add(tile, tiles), tile.tokens
        weights[places[number - tile.index] : place + 1] = 0
    return np.repeat(ids, repeats), np.repeat(weights, repeats)


def tile_starts(ids: np.ndarray) -> np.ndarray:
    """The index of each tile's first token. Some text always stands between two tiles."""
    return np.flatnonzero(np.diff(ids >= FIRST_TILE_ID, prepend=False))[::2]


def tiles_in(ids: Any, tiles: Tiles) -> Iterator[tuple[int, Tile]]:
    """Each tile of a sequence, after the index of its first token."""
    ids = np.asarray(ids)
    return ((int(start), tiles[int(ids[start])]) for start in tile_starts(ids))


def shown_images(ids: Any, tiles: Tiles) -> list[ImageFile]:
    return [tile.image for _, tile in tiles_in(ids, tiles) if tile.index == 0]


def _add(tile: Tile, tiles: dict[int, Tile]) -> int:
    """The tile's id. If another tile has that already, it gets the next free one."""
    wanted = int.from_bytes(hashlib.blake2b(f"{tile.image.digest}-{tile.index}".encode(), digest_size=8).digest())
    candidates = (FIRST_TILE_ID + number % TILE_IDS for number in itertools.count(wanted))
    return next(token for token in candidates if tiles.setdefault(token, tile) == tile)


def _miscounted(token: str, are_too_many: bool) -> BadRow:
    if are_too_many:
        return BadRow(f"the text spells out {token}, with no image for it. Write <image> where an image belongs.")
    return BadRow("the chat template drops an image. Put it in a user's turn, or set chat_template_path.")
