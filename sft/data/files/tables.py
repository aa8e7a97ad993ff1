"""Records from CSV files and workbooks. Cells stay text, and rows are numbered as a spreadsheet shows them."""

import csv
import datetime
import io
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol

from sft.data.files.cells import CsvText, SheetCell, UnnamedColumn, cell_text
from sft.data.files.reading import MAX_RECORD_CHARACTERS, BadFile, Cursor, Note, NumberedRecords, Opener, column_name
from sft.rendering.conversation import BadRow

HEADER_SEARCH_ROWS = 20
DELIMITERS = ",\t;|"
# How a workbook writes a character that XML cannot hold, and an underscore that would look like such an escape.
XML_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF])_")
TOO_WIDE = "the row has more cells than the header. Put quotes around text with a separator in it."


class Header(Protocol):
    """What a reader needs to know of the columns that are looked for. The dialects implement it."""

    @property
    def keeps_cells(self) -> bool:
        """Whether columns and cells stay as the file has them, so that they can be written back.

        Otherwise columns are lower-cased, unnamed ones and empty rows are left out, a workbook's cells become text,
        and class numbers become their names.
        """
        ...

    def fits(self, cells: Sequence[Any]) -> bool:
        """Whether a row names the columns that are looked for."""
        ...

    def find(self, top: Sequence[Sequence[Any]]) -> int | None:
        """The index of the header among a table's first filled rows."""
        ...

    def no_header(self, columns: Sequence[str]) -> str:
        """The error message for a table with these columns, which do not fit."""
        ...


def read_csv(open_text: Opener, name: str, header: Header, note: Note, cursor: Cursor) -> NumberedRecords:
    # The csv module has no limit but this process-wide one, whose default refuses long documents.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text() as file:
        lines = [file.readline(MAX_RECORD_CHARACTERS) for _ in range(HEADER_SEARCH_ROWS)]
    delimiter, is_spaced = _find_delimiter(lines, name, header)
    with open_text() as file:
        if header.keeps_cells and isinstance(file, io.TextIOWrapper):
            file.reconfigure(newline="")  # A line break inside a cell stays as it is.
        # Iterating over the file itself would switch its `tell` off.
        reader = csv.reader(iter(file.readline, ""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        if header.keeps_cells:
            table = (list(map(CsvText, cells)) for cells in _checked(reader))
            yield from _kept_records(table, name, header, note, is_sheet=False)
            return
        titles, rows = _split_at_header(_checked(reader), name, header, note)
        if cursor.start:
            last, offset = cursor.start
            file.seek(offset)
            rows = enumerate(_checked(reader, last), last + 1)
        for count, (number, record) in enumerate(_records(titles, rows, name, note)):
            # The search for the header has read ahead of the first records.
            if file.seekable() and (cursor.start or count >= HEADER_SEARCH_ROWS):
                cursor.tell = lambda number=number: [number, file.tell()]
            yield number, record


def _find_delimiter(lines: list[str], name: str, header: Header) -> tuple[str, bool]:
    """The delimiter that gives a known header, or else the most columns; and whether a space follows it."""

    def columns_with(delimiter: str) -> tuple[bool, list[str]]:
        """Whether a known header is found with this delimiter, and that header or else the first row."""
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        known = next((row for row in rows if header.fits(row)), None)
        return known is not None, known or next(filter(None, rows), [])

    candidates = "\t" + DELIMITERS if ".tsv" in name.lower() else DELIMITERS  # The first wins a tie.
    found = {candidate: columns_with(candidate) for candidate in candidates}
    delimiter = max(found, key=lambda candidate: (found[candidate][0], len(found[candidate][1])))
    _, columns = found[delimiter]
    # A space after each separator in the header is a way of writing, and not part of the cells below it.
    spaced = re.compile(f'"?{re.escape(delimiter)} +"?'.join(map(re.escape, columns[:64])))
    return delimiter, len(columns) > 1 and any(map(spaced.search, lines))


def _checked(rows: Iterable[list[str]], rows_before: int = 0) -> Iterator[list[str]]:
    number = rows_before
    try:
        for number, cells in enumerate(rows, rows_before + 1):  # noqa: B007
            yield cells
    except csv.Error as error:
        advice = 'A cell that starts with " must end with one, and a " inside it is written twice.'
        raise BadFile(number + 1, f"cannot read the row: {error}. {advice}") from error


def read_xlsx(file: BinaryIO, name: str, header: Header, note: Note) -> NumberedRecords:
    import openpyxl

    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise BadFile(1, f"not an xlsx workbook ({error}).") from error
    try:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
        tops = {sheet: list(itertools.islice(sheet.values, HEADER_SEARCH_ROWS)) for sheet in book.worksheets}
        filled = [sheet for sheet, rows in tops.items() if any(map(any, rows))] or book.worksheets
        sheet = next((s for s in filled if any(map(header.fits, tops[s]))), filled[0])
        if others := [other.title for other in filled if other is not sheet]:
            note("other_sheets", f"{name}: read the sheet {sheet.title} only, and not {', '.join(others)}.")
        if header.keeps_cells:
            yield from _kept_records(map(_kept_row, sheet.iter_rows()), name, header, note, is_sheet=True)
        else:
            table = (list(map(_cell_text, row)) for row in sheet.iter_rows())
            yield from _records(*_split_at_header(table, name, header, note), name, note)
    finally:
        book.close()


def _kept_row(row: Sequence[Any]) -> list[Any]:
    """A workbook's row, up to its last value."""
    cells = list(map(_kept_cell, row))
    while cells and cells[-1] is None:
        cells.pop()
    return cells


def _kept_cell(cell: Any) -> Any:
    """A workbook's cell with its own type and format."""
    value, style, is_error = cell.value, cell.number_format, cell.data_type == "e"
    if isinstance(value, str) and not is_error:
        return XML_ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    if value is None or (style == "General" and not is_error):
        return value
    shown = _cell_text(cell)
    if isinstance(value, int) and re.fullmatch(r"0+(\\?-0+)+", style):  # A code in groups, such as 00501-1234.
        digits = iter(f"{value:0{style.count('0')}}")
        grouped = "".join(next(digits) if mark == "0" else mark for mark in style.replace("\\", ""))
        shown = shown if value < 0 or next(digits, None) else grouped
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in style.lower():
        value = value.date()
    return SheetCell(value, style, is_error, shown if isinstance(shown, str) else None)


def _cell_text(cell: Any) -> str | BadRow:
    """A workbook's cell as the text that it shows, where that is certain."""
    value, style = cell.value, cell.number_format
    if cell.data_type == "e":
        return BadRow(f"holds the spreadsheet error {value}.")
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and style in ("General", "@"):
        return f"{value:.15g}"
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", style):
        return f"{value:0{len(style)}.{len(style.partition('.')[2])}f}"
    if isinstance(value, datetime.datetime) and style.lower().replace("\\", "") == "yyyy-mm-dd":
        return value.date().isoformat()
    return BadRow(f"holds {value} in the format {style}, so its text is unclear. Store it as text, or save as CSV.")


def _split_at_header(
    table: Iterable[list[Any]], name: str, header: Header, note: Note
) -> tuple[list[Any], Iterator[tuple[int, list[Any]]]]:
    """The header's cells, and the numbered rows under it, empty ones included. Neither, if the table is empty."""
    rows = enumerate(table, 1)
    top: list[tuple[int, list[Any]]] = []
    seen: list[tuple[int, list[Any]]] = []
    for number, cells in rows:
        is_filled = _is_filled(cells)
        if top or is_filled:
            seen.append((number, cells))
        if is_filled:
            top.append((number, ["" if cell is None else cell for cell in cells]))
        if len(top) == HEADER_SEARCH_ROWS:
            break
    if not top:
        return [], rows
    at = header.find([cells for _, cells in top])
    if at is None:
        number, cells = max(top, key=lambda row: sum(map(bool, row[1])))
        raise BadFile(number, header.no_header([str(cell).strip() for cell in cells if cell]))
    number, titles = top[at]
    if at:
        note("title", f"{name}: the header is row {number}; the {at} row(s) above it are not data.")
    if twice := [column for column, count in Counter(map(column_name, titles)).items() if column and count > 1]:
        raise BadFile(number, f"the column {twice[0]} is there twice.")
    return titles, itertools.chain((row for row in seen if row[0] > number), rows)


def _records(titles: list[Any], rows: Iterable[tuple[int, list[Any]]], name: str, note: Note) -> NumberedRecords:
    columns = list(map(column_name, titles))
    width = 1 + max((index for index, column in enumerate(columns) if column), default=0)
    for number, cells in rows:
        if list(map(column_name, cells)) == columns:
            note("repeated_header", f"{name}:{number}: left out a repeat of the header.")
        elif _is_filled(cells[width:]):
            yield number, BadRow(TOO_WIDE)
        elif _is_filled(cells):
            padded = itertools.zip_longest(columns[:width], cells[:width], fillvalue="")
            yield number, {key: cell for key, cell in padded if key}


def _kept_records(table: Iterable[list[Any]], name: str, header: Header, note: Note, is_sheet: bool) -> NumberedRecords:
    """Every row with every column. Only the rows at the end that have no cells at all are left out."""
    titles, rows = _split_at_header(table, name, header, note)
    columns, keys, missing = list(map(column_name, titles)), _kept_keys(titles), None if is_sheet else ""
    blank_rows = 0
    for number, cells in rows:
        if not cells:
            blank_rows += 1
            continue
        for blank in range(number - blank_rows, number):
            yield blank, dict.fromkeys(keys, missing)
        blank_rows = 0
        if is_sheet and len(cells) > len(keys):
            keys = _kept_keys([*titles, *[""] * (len(cells) - len(titles))])
        if columns[1:] and list(map(column_name, cells)) == columns:
            note("repeated_header", f"{name}:{number}: left out a repeat of the header.")
        elif _is_filled(cells[len(keys) :]):
            yield number, BadRow(TOO_WIDE)
        else:
            yield number, dict(zip(keys, itertools.chain(cells, itertools.repeat(missing)), strict=False))


def _kept_keys(titles: Sequence[Any]) -> list[str]:
    """A different key for each column. One with no name is called as pandas calls it."""
    names, keys = [title if isinstance(title, str) else cell_text(title) for title in titles], []
    for index, key in enumerate(names):
        if not key.strip():
            key = UnnamedColumn(f"Unnamed: {index}")
            while key in names:
                key = UnnamedColumn(f"{key}.1")
        keys.append(key)
    return keys


def _is_filled(cells: Sequence[Any]) -> bool:
    return any(cell is not None and str(cell).strip() for cell in cells)
