"""Sources whose records stay as they are, so that they can be written back. Each can be read several times."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sft.config.compression import plain_name
from sft.config.schema import DataKeys
from sft.data.files import arrow
from sft.data.files.cells import SheetCell
from sft.data.files.discover import find_files
from sft.data.files.reading import Note
from sft.data.files.sources import Source, check_is_records, file_sources, frame_records
from sft.errors import UserError

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Input:
    source: Source
    as_trained: Callable[[Any], Any] = lambda cell: cell
    """From a cell as it is kept to the cell that training would read."""
    types: Callable[[], Mapping[str, Any]] = dict
    """The Arrow type of each column, if the source has types. Call it once a record has been read."""


def open_inputs(key: str, data: Any, config: DataKeys, note: Note) -> list[Input]:
    """`data` is anything that `train_file` takes, and `key` names it in messages."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    is_listed = isinstance(data, list | tuple) or (isinstance(data, Mapping) and _are_shares(data.values()))
    if not (is_listed and data and all(isinstance(item, str | os.PathLike) for item in data)):
        return [_object_input(key, data)]
    sources = []
    for pattern in data:
        found, remark = find_files("input_file", os.fspath(pattern), config)
        sources += file_sources(os.fspath(pattern), found, config.data_encoding)
        if remark:
            note(remark, remark)
    return list(map(as_input, sources))


def _are_shares(values: Iterable[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def as_input(source: Source) -> Input:
    path, ending = source.path, plain_name(source.name).lower().rpartition(".")[2]
    if path and ending in ("parquet", "arrow"):
        return Input(source, arrow.without_nulls, lambda: arrow.column_types(arrow.read_schema(path, ending)))
    return Input(source, _table_cell) if ending in ("csv", "tsv", "xlsx") else Input(source)


def _table_cell(cell: Any) -> Any:
    if isinstance(cell, SheetCell):
        return cell.value if cell.shown is None else cell.shown
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return cell.replace("\r\n", "\n").replace("\r", "\n") if isinstance(cell, str) else cell


def _object_input(name: str, data: Any) -> Input:
    check_is_records(name, data)
    if hasattr(data, "column_names"):
        source = Source(name, lambda header, note: enumerate(arrow.stored_records(data), 1))
        types = arrow.column_types(data.features.arrow_schema) if data.features else {}
        return Input(source, arrow.without_nulls, lambda: types)
    if hasattr(data, "iterrows"):
        if twice := [column for column, count in Counter(map(str, data.columns)).items() if count > 1]:
            raise UserError(f"{name}: the column {twice[0]} is there twice.")
        return Input(Source(name, lambda header, note: enumerate(_frame_records(data), 1)))
    records = list(data) if isinstance(data, Iterator) else data
    return Input(Source(name, lambda header, note: enumerate(map(_python_record, records), 1)))


def _frame_records(frame: Any) -> Iterator[Any]:
    """An index that has a name is a column too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    for start in range(0, len(frame), BATCH_ROWS):
        part = frame.iloc[start : start + BATCH_ROWS]
        yield from map(_python_record, frame_records(part.reset_index(levels) if levels else part))


def _python_record(record: Any) -> Any:
    if not isinstance(record, Mapping):
        return record
    cells = {str(column): arrow.from_pandas(cell) for column, cell in record.items()}
    # pandas marks a missing cell with NaN, also among text.
    return {column: None if isinstance(cell, float) and math.isnan(cell) else cell for column, cell in cells.items()}
