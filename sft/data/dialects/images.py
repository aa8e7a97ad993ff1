"""Finding a record's images, in its columns or in its turns, and giving each its place in the conversation."""

import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from sft.config.splits import IMAGE_ENDINGS
from sft.data.dialects import records
from sft.data.dialects.fields import RecordNotes
from sft.data.dialects.shapes import PAIRS, SYSTEM_COLUMNS, TURN_COLUMNS
from sft.data.dialects.values import is_empty
from sft.data.files.images import ImageReader
from sft.data.files.json_rows import parse_json
from sft.data.files.reading import column_name
from sft.errors import UserError
from sft.hf.processors import SEEING_MODELS
from sft.hf.processors.base import ImageProcessor
from sft.rendering.conversation import IS_TEMPLATED, BadRow, Conversation, Message
from sft.rendering.images import IMAGE_SLOT, IMAGES, images_in

IMAGE_COLUMNS = re.compile(r"image(s|_urls?|_paths?)?")
# These are read only if their cell looks like an image.
POSSIBLE_COLUMNS = re.compile(
    r"((image|img|picture|photo)s?[_ ]?)?(file[_ ]?)?(path|name|url|file|)s?(?<!^name)(?<!^url)"
)
# As `train_image_column`, this leaves the images out.
NO_COLUMN = "none"
REPLY_COLUMNS = {*(reply for _, reply in PAIRS), "caption", "description", "text"}
IMAGE_MARK = "<image>"
# How data marks an image's place in a text.
MARKS = (IMAGE_SLOT, IMAGE_MARK, "<|image|>", "<start_of_image>", "<|vision_start|><|image_pad|><|vision_end|>")
ANY_MARK = re.compile("|".join(map(re.escape, MARKS)))
CANNOT_SEE = f"the model takes no images here. {SEEING_MODELS} do."


@dataclass(frozen=True)
class RecordImages:
    """How the records of one source give their images."""

    processor: Callable[[], ImageProcessor | None] = lambda: None
    """It is loaded only once a record may have an image."""
    named: Sequence[str] = ()
    """`train_image_column`."""
    reader: ImageReader = field(default_factory=ImageReader)
    folder: Path | None = Path()
    """What paths are relative to. None reads no files."""
    refused_by: str | None = None
    """A setting that cannot go with images."""

    def beside(self, data_file: Path | None) -> "RecordImages":
        return replace(self, folder=data_file.parent if data_file else Path())

    def columns(self, names: Collection[str]) -> list[str]:
        """Those of some lower-cased columns that may hold images, the likeliest first."""
        return _columns(tuple(names), tuple(self.named))

    def take(
        self, cells: dict[str, Any], shown: Collection[str], notes: RecordNotes
    ) -> tuple[dict[str, Any], list[str], list[Any]]:
        """The cells without their images, the columns that had those, and the images.

        A column in `shown` is a part of the prompt, and so stays, with a mark for each of its images.
        """
        if NO_COLUMN in self.named:
            return {name: cell for name, cell in cells.items() if not IMAGE_COLUMNS.fullmatch(name)}, [], []
        candidates = [name for name in self.columns(cells) if self._holds_images(name, cells[name])]
        if not candidates or not (self._is_named(candidates[0]) or self.processor()):
            return cells, [], []
        filled = [name for name in candidates if not is_empty(cells[name])] or candidates
        taken = [name for name in candidates if self._is_named(name)] or filled[:1]
        found = {name: _listed(name, cells[name]) for name in taken}
        left_out = [name for name in self.columns(cells) if name not in taken and IMAGE_COLUMNS.fullmatch(name)]
        notes.unused |= {("column", name) for name in left_out if not is_empty(cells[name])}
        rest = {name: cell for name, cell in cells.items() if name not in taken and name not in left_out}
        rest |= {name: IMAGE_MARK * len(found[name]) for name in taken if name in shown}
        return rest, taken, [image for images in found.values() for image in images]

    def place(self, conversation: Conversation, given: Sequence[Any] | None = None) -> Conversation:
        """Reads the images of the turns, and the `given` ones of a column. That is None if there is no such column."""
        messages = conversation.messages
        if not (given or any(IMAGES in message for message in messages)):
            self._check_no_mark(messages, has_column=given is not None)
            return conversation
        if not self.processor():
            raise BadRow(f"it has an image, but {CANNOT_SEE}")
        if self.refused_by:
            raise UserError(
                f"The data has images, which {self.refused_by} cannot take. Leave that out, or train on the text alone "
                f"with train_image_column={NO_COLUMN}."
            )
        if messages[0].get(IS_TEMPLATED):
            raise BadRow("a prompt that is in the chat template already can have no image. Give it as text or turns.")
        messages = list(map(self._with_own_images, messages))
        images = [self.reader.read(image, self.folder) for image in given or ()]
        places = sum(image is None for message in messages for image in message.get(IMAGES, ()))
        if not places:
            return replace(conversation, messages=_opening_with(images, messages))
        if places != len(images):
            raise BadRow(f"the text has a place for {places} image(s), but the row gives {len(images)}.")
        rest = iter(images)
        for message in messages:
            if IMAGES in message:
                message[IMAGES] = [image or next(rest) for image in message[IMAGES]]
        return replace(conversation, messages=messages)

    def refuse_unseen(self, cells: dict[str, Any]) -> None:
        """For the cells that `take` has left."""
        for name in self.columns(cells):
            if IMAGE_COLUMNS.fullmatch(name) and not is_empty(cells[name]):
                raise BadRow(f"the column {name} cannot be used: {CANNOT_SEE} {records.TO_IGNORE}")

    def _is_named(self, column: str) -> bool:
        return column in map(column_name, self.named)

    def _holds_images(self, column: str, cell: Any) -> bool:
        return self._is_named(column) or bool(IMAGE_COLUMNS.fullmatch(column)) or _looks_like_image(cell)

    def _with_own_images(self, message: Message) -> Message:
        """A copy with a slot for each mark. It has the image that the turn itself gives for the slot, or else None."""
        if message["role"] == "assistant":
            if IMAGES in message:
                raise BadRow("an assistant's turn has an image, and the model writes only text.")
            return message
        own = iter(message.get(IMAGES, ()))
        sources = [next(own, None) if mark == IMAGE_SLOT else None for mark in ANY_MARK.findall(message["content"])]
        images = [None if source is None else self.reader.read(source, self.folder) for source in sources]
        return (
            message | {"content": ANY_MARK.sub(IMAGE_SLOT, message["content"]), IMAGES: images} if images else message
        )

    def _check_no_mark(self, messages: list[Message], has_column: bool) -> None:
        """`<image>` is only text in a row that has no column for it, unless it is the model's own token."""
        is_marked = any(IMAGE_MARK in message["content"] for message in messages if message["role"] != "assistant")
        processor = self.processor() if is_marked and NO_COLUMN not in self.named else None
        if processor and (has_column or processor.placeholder == IMAGE_MARK):
            raise BadRow(f"the text has {IMAGE_MARK}, but the row gives no image. See train_image_column.")


def caption_column(columns: Collection[str], image_columns: Collection[str]) -> str | None:
    """If some columns have an image and its label or caption, but no prompt: the column of that reply."""
    ignored = {*image_columns, *SYSTEM_COLUMNS, *records.ROW_WEIGHTS}
    others = [name for name in columns if name not in ignored and not records.ID_COLUMNS.fullmatch(name)]
    replies = [name for name in others if name in REPLY_COLUMNS or records.LABEL_COLUMNS.fullmatch(name)]
    prompts = {
        *TURN_COLUMNS,
        *(prompt for prompt, _ in PAIRS),
        "contents",
        "query",
        "problem",
        "input_text",
        "input_ids",
    }
    if not image_columns or prompts & set(others):
        return None
    return replies[0] if len(replies) == 1 else others[0] if len(others) == 1 else None


@functools.lru_cache(maxsize=256)
def _columns(names: tuple[str, ...], named: tuple[str, ...]) -> list[str]:
    """A file that lacks the named columns is read by the usual ones, as an eval file may be."""
    usual = sorted(filter(IMAGE_COLUMNS.fullmatch, names), key=len)
    possible = [name for name in names if name and name not in usual and POSSIBLE_COLUMNS.fullmatch(name)]
    return list(dict.fromkeys([*(name for name in map(column_name, named) if name in names), *usual, *possible]))


def _looks_like_image(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_looks_like_image, cell))
    if isinstance(cell, dict):
        return cell.keys() <= {"bytes", "path"} and any(map(_looks_like_image, cell.values()))
    if isinstance(cell, str | os.PathLike):
        text = os.fspath(cell).strip()
        return text.startswith("data:image/") or (text.lower().endswith(IMAGE_ENDINGS) and "://" not in text)
    return isinstance(cell, bytes | Image)


def _listed(column: str, cell: Any) -> list[Any]:
    """The images in a cell. In a table, a list of them is JSON or as pandas writes it."""
    if isinstance(cell, BadRow):
        raise BadRow(f"{column} {cell}")
    if isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", cell, re.DOTALL):
        cell = parse_json(cell) if '"' in cell else re.findall(r"'([^']*)'", cell)
    return [image for image in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(image)]


def _opening_with(images: list[Any], messages: list[Message]) -> list[Message]:
    """Images that have no mark open the first user turn, unless a turn has them already."""
    shown = images_in(messages)
    if not (images := [image for image in images if image not in shown]):
        return messages
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise BadRow("the row has an image, but no user's turn for it.")
    user = messages[first]
    user = user | {"content": IMAGE_SLOT * len(images) + user["content"], IMAGES: [*images, *user.get(IMAGES, ())]}
    return [*messages[:first], user, *messages[first + 1 :]]
