"""Records from a `.txt` file."""

import re
from collections.abc import Iterator
from typing import TextIO

from sft.data.files.json_rows import read_json
from sft.data.files.reading import Cursor, NumberedRecords, Opener

PART_CHARACTERS = 2**16


class Unfinished(dict[str, str]):
    """A record whose text goes on in the next record."""


def read_paragraphs(open_text: Opener, cursor: Cursor) -> NumberedRecords:
    """Each paragraph is a record of plain text, numbered by its first line. JSON lines are read as such."""
    with open_text() as file:
        is_json = re.match(r'\s*(\[\s*)?\{\s*"', file.read(4096))
    if is_json:
        yield from read_json(open_text, cursor)
        return
    with open_text() as file:
        yield from _paragraphs(file)


def part_end(text: str, start: int = 0) -> int:
    """Where to end a part of a longer text: before a space or a line break if one is near, as tokens rarely span it."""
    end = start + PART_CHARACTERS
    found = (text.rfind(gap, end - PART_CHARACTERS // 8, end) for gap in " \n")
    return next((at for at in found if at > 0), end)


def _paragraphs(file: TextIO) -> NumberedRecords:
    """A long paragraph comes as several records, so that neither it nor a long line is ever whole in memory."""
    text, first = "", 0
    for number, line, is_blank in _lines(file):
        if is_blank:
            if text.strip():
                yield first, {"text": text.rstrip("\n")}
            text = ""
            continue
        first = first if text else number
        text += line
        while len(text) > PART_CHARACTERS and len(text.rstrip()) > PART_CHARACTERS:
            end = part_end(text)
            if text[:end].strip():
                yield first, Unfinished(text=text[:end])
            text, first = text[end:], first + text.count("\n", 0, end)
    if text.strip():
        yield first, {"text": text.rstrip("\n")}


def _lines(file: TextIO) -> Iterator[tuple[int, str, bool]]:
    """Each line, or each stretch of a long one, with its number and whether it is a whole blank line."""
    number, opens = 1, True
    while line := file.readline(PART_CHARACTERS):
        yield number, line, opens and line.isspace()
        opens = line.endswith("\n")
        number += opens
