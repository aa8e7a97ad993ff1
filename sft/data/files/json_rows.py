"""Records in JSON: one a line, or in an array. Parsed by Python, since Arrow would merge their schemas."""

import itertools
import json
import re
from collections import Counter
from typing import Any, TextIO

from sft.data.files.reading import MAX_RECORD_CHARACTERS, BadFile, Cursor, NumberedRecords, Opener
from sft.rendering.conversation import BadRow

MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."
SPACE = re.compile(r"\s*")
WINDOW_CHARACTERS = 2**18
# A value or an error this near the end of the text that has been read may only be a number or a word cut in two.
MARGIN = 16


class WrittenFloat(float):
    """Remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, written: str) -> None:
        self.written = written


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise BadRow(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is there twice.")
    return result


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg} at character {error.pos + 1}.") from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error
    except ValueError as error:
        raise BadRow(str(error)) from error


def check_limits(record: Any) -> None:
    """Refuses a record that is too long or nested too deep."""
    level, characters = [record], 0
    for _ in range(MAX_DEPTH + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        if characters > MAX_RECORD_CHARACTERS:
            raise BadRow(TOO_LONG)
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = list(itertools.chain.from_iterable(nested))
        if not level:
            return
    raise BadRow(TOO_DEEP)


def read_json(open_text: Opener, cursor: Cursor) -> NumberedRecords:
    """Tells lines from an array by the content, not by the file's ending."""
    with open_text() as file:
        start = file.read(4096).lstrip()
    is_array = re.match(r"\[\s*[{\]]", start) is not None
    with open_text() as file:
        if is_array or re.match(r"\{\s*\n", start):
            yield from _read_document(file, is_array, cursor)
        else:
            yield from _read_lines(file, cursor)


def _read_lines(file: TextIO, cursor: Cursor) -> NumberedRecords:
    number = 0
    if cursor.start:
        number, offset = cursor.start
        file.seek(offset)
    if file.seekable():
        cursor.tell = lambda: [number, file.tell()]
    while line := file.readline(MAX_RECORD_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS + 1:
            while line and not line.endswith("\n"):
                line = file.readline(MAX_RECORD_CHARACTERS)
            yield number, BadRow(TOO_LONG)
        # Files joined with `cat` have a byte order mark at each seam.
        elif line := line.lstrip("\ufeff").strip():
            try:
                yield number, parse_json(line)
            except BadRow as error:
                yield number, error


class _Window:
    """The part of a file that is being decoded. What lies before it has been dropped."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self._lines_dropped = self._columns_dropped = 0
        self._reads: list[tuple[int, int]] = []
        """For each read that gave some of the text: the file's offset before it, and where in the text it began."""

    def tell(self) -> list[int]:
        self._drop_decoded()
        offset, began = self._reads[0]
        return [offset, -began, self._lines_dropped, self._columns_dropped]

    def seek(self, place: list[int]) -> None:
        offset, characters, self._lines_dropped, self._columns_dropped = place
        self._file.seek(offset)
        self._file.read(characters)

    def peek(self) -> str:
        """Skips space, and gives the next character. Empty at the end of the file."""
        while True:
            self._at = SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        if is_next:
            self._at += 1
        return is_next

    def decode(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + MARGIN > len(self._text)
                if may_be_cut and self._read_more():
                    continue
                line = self._lines_dropped + error.lineno
                column = error.colno + (self._columns_dropped if error.lineno == 1 else 0)
                raise BadRow(f"not valid JSON: {error.msg} at line {line}, column {column}.") from error
            if end + MARGIN <= len(self._text) or not self._read_more():
                self._at = end
                return value

    def _read_more(self) -> bool:
        """At least doubles the text that is left, so that a long row is decoded only a few times."""
        offset = self._file.tell() if self._file.seekable() else 0
        more = self._file.read(max(WINDOW_CHARACTERS, len(self._text) - self._at))
        if more:
            self._reads.append((offset, len(self._text)))
            self._text += more
            self._drop_decoded()
        return bool(more)

    def _drop_decoded(self) -> None:
        *lines, last = self._text[: self._at].split("\n")
        self._lines_dropped += len(lines)
        self._columns_dropped = len(last) + (0 if lines else self._columns_dropped)
        self._reads = [(offset, began - self._at) for offset, began in self._reads]
        while len(self._reads) > 1 and self._reads[1][1] <= 0:
            del self._reads[0]
        self._text, self._at = self._text[self._at :], 0


def _read_document(file: TextIO, is_array: bool, cursor: Cursor) -> NumberedRecords:
    """An array, or objects that each span several lines. Decoded a row at a time, to keep memory low."""
    window, number = _Window(file), 0
    if cursor.start:
        number, place = cursor.start
        window.seek(place)
    elif is_array:
        window.take("[")
    if file.seekable():
        cursor.tell = lambda: [number, window.tell()]
    while True:
        if is_array and number and not window.take(",") and window.peek() != "]":
            raise BadFile(number, "not valid JSON: a comma or the closing ] must follow this row.")
        if window.take("]") if is_array else window.peek() == "":
            break
        number += 1
        try:
            row = window.decode()
        except RecursionError as error:
            raise BadFile(number, TOO_DEEP) from error
        except ValueError as error:
            raise BadFile(number, str(error)) from error
        yield number, row
    if window.peek():
        raise BadFile(number, "not valid JSON: more follows the array's closing ].")
