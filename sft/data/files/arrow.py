"""Records from Arrow: Parquet files, saved data sets, and the objects of `datasets` and pandas."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sft.config.compression import Openable
from sft.data.files.reading import BadFile, Cursor, NumberedRecords


def read_arrow(path: Openable, ending: str, keeps_cells: bool, cursor: Cursor) -> NumberedRecords:
    """A Parquet file, or an Arrow one as `Dataset.save_to_disk` writes it."""
    import pyarrow
    from pyarrow import ipc, parquet

    number, skipped = cursor.start or 0, 0
    try:
        with pyarrow.OSFile(str(path)) if isinstance(path, Path) else path.open("rb") as file:
            if ending == "parquet":
                table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
                first = bisect.bisect(list(itertools.accumulate(sizes)), number)
                schema, skipped = table.schema_arrow, number - sum(sizes[:first])
                groups = (table.iter_batches(1024, [group], use_threads=False) for group in range(first, len(sizes)))
                batches = itertools.chain.from_iterable(groups)
                cursor.tell = lambda: number
            else:
                batches = ipc.open_stream(file)
                schema = batches.schema
            records = (record for batch in batches for record in batch.to_pylist())
            records = itertools.islice(records, skipped, None)
            for record in records if keeps_cells else from_arrow(records, _features(schema)):
                number += 1
                yield number, record
    except pyarrow.ArrowException as error:
        raise BadFile(number + 1, f"not a readable {ending.title()} file ({error}).") from error


def read_schema(path: Path, ending: str) -> Any:
    import pyarrow
    from pyarrow import ipc, parquet

    with pyarrow.OSFile(str(path)) as file:
        return parquet.read_schema(file) if ending == "parquet" else ipc.open_stream(file).schema


def column_types(schema: Any) -> dict[str, Any]:
    return {field.name: field.type for field in schema}


def from_arrow(records: Iterable[dict[str, Any]], features: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Records as they were before Arrow: with no added nulls, and with the class names that `features` lists."""
    classes = {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    for stored in records:
        record = {column: without_nulls(value) for column, value in stored.items()}
        for column in classes.keys() & record:
            # -1 is `datasets`' mark for a record with no label.
            record[column] = None if record[column] in (None, -1) else classes[column][record[column]]
        yield record


def stored_records(dataset: Any) -> Iterator[dict[str, Any]]:
    """The records of a `datasets.Dataset`, with nothing decoded."""
    for batch in dataset.with_format("arrow").iter(256):
        yield from batch.to_pylist()


def from_pandas(value: Any, in_array: bool = False) -> Any:
    """pandas reads Arrow's lists as arrays, and the objects in them have the nulls that Arrow added."""
    if isinstance(value, np.ndarray | list):
        return [from_pandas(item, in_array or isinstance(value, np.ndarray)) for item in value]
    if isinstance(value, dict):
        return {key: from_pandas(item, in_array) for key, item in value.items() if item is not None or not in_array}
    return value.item() if isinstance(value, np.generic) else value


def _features(schema: Any) -> dict[str, Any]:
    """The column types that `datasets` stores in a file's schema."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return stored.get("info", {}).get("features", {})


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all records' objects, which would add null arguments to tool calls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
