"""From `input_file` to the rows that predict writes back, and their prompts. No row is kept in memory."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sft.data.audit import Audit
from sft.data.dialects.prompts import CONTEXT_ROLES, USUAL_ROLES, PromptColumns, PromptHeader
from sft.data.dialects.values import is_empty
from sft.data.files.inputs import Input
from sft.data.files.json_rows import check_limits
from sft.data.files.paragraphs import PART_CHARACTERS, Unfinished
from sft.data.files.reading import Note, column_name
from sft.errors import UserError, printable
from sft.rendering.conversation import BadRow, Conversation, strings_in
from sft.rendering.images import Tile
from sft.rendering.renderer import Renderer

log = logging.getLogger(__name__)

SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class _File:
    input: Input
    columns: PromptColumns
    types: Mapping[str, Any]
    header: PromptHeader


@dataclass(frozen=True)
class Row:
    where: str
    """Its `file:line`."""
    cells: Mapping[str, Any]
    """As the file has them."""
    _file: _File

    @property
    def is_empty(self) -> bool:
        return all(map(is_empty, self.cells.values()))

    @property
    def types(self) -> Mapping[str, Any]:
        """The Arrow types that its file gives the columns."""
        return self._file.types

    @property
    def columns(self) -> PromptColumns:
        return self._file.columns

    @property
    def header(self) -> PromptHeader:
        return self._file.header

    def trained_cells(self) -> dict[str, Any]:
        """As training would read them."""
        return {key: self._file.input.as_trained(cell) for key, cell in self.cells.items()}

    def prompt(self) -> Conversation:
        """Raises `BadRow` if it has none."""
        columns, as_trained = self._file.columns, self._file.input.as_trained
        images = self.header.images.beside(self._file.input.source.path)
        return columns.read({key: as_trained(cell) for key, cell in self.cells.items() if columns.uses(key)}, images)


class Rows:
    """The rows of some inputs, which are read again at each iteration. Each file's columns are chosen once."""

    def __init__(self, inputs: Sequence[Input], header: PromptHeader, audit: Audit) -> None:
        self._header = header
        self._files: list[_File] = []
        self.columns: dict[str, None] = {}
        """Of all files."""
        for given in inputs:
            # Records in JSON need not have the same keys, so only the whole file shows its columns.
            keys, first = {}, None
            for where, cells in self._records(given, audit.note):
                keys.update(dict.fromkeys(cells))
                first = first or where
                audit.rows += 1
            if first:
                self._add_file(given, list(keys), first)

    def __iter__(self) -> Iterator[Row]:
        for file in self._files:
            for where, cells in self._records(file.input, lambda kind, message: None):  # The audit has these notes.
                yield Row(where, cells, file)

    def _records(self, given: Input, note: Note) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """What cannot be read at all cannot be written back either, so it is never skipped."""
        for number, record in given.source.records(self._header, note):
            where = f"{given.source.name}:{number}"
            try:
                check_record(record)
            except BadRow as error:
                raise UserError(f"{where}: {error}") from error
            yield where, record

    def _add_file(self, given: Input, keys: list[str], first: str) -> None:
        try:
            columns = self._header.choose(keys)
        except BadRow as error:
            raise UserError(f"{first}: {error}") from error
        if not self._files or columns != self._files[-1].columns:
            log.info("%s", printable(f"{given.source.name}: {self._describe(columns, keys)}"))
        self._files.append(_File(given, columns, given.types(), self._header))
        self.columns.update(dict.fromkeys(keys))

    def _describe(self, columns: PromptColumns, keys: list[str]) -> str:
        names, text = list(map(column_name, keys)), f"reading {columns}."
        if hidden := [name for name in names if name in USUAL_ROLES and not columns.uses(name)]:
            text += f" Not shown to the model: {', '.join(hidden)}."
        trained = [name for name, role in self._header.trained.items() if role in CONTEXT_ROLES]
        if absent := [name for name in trained if name not in names]:
            text += f" Trained on, but not in this file: {', '.join(absent)}."
        return text


def check_record(record: Any) -> None:
    if isinstance(record, BadRow):
        raise record
    if not isinstance(record, Mapping):
        raise BadRow(f"a row must be an object, not a {type(record).__name__}.")
    if isinstance(record, Unfinished):
        raise BadRow(f"the paragraph has over {PART_CHARACTERS:,} characters. Give such a prompt in a .jsonl file.")
    check_limits(record)


def prompt_tokens(renderer: Renderer, prompt: Conversation, tiles: dict[int, Tile] | None = None) -> list[int]:
    """`tiles` gains those of the prompt's images."""
    if any(map(SURROGATE.search, strings_in([prompt.messages, prompt.tools]))):
        raise BadRow("the prompt holds half of a character (a lone surrogate escape).")
    return renderer.prompt_ids(prompt.messages, prompt.tools, tiles)
