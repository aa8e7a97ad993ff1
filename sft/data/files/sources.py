"""Where records come from: files, `datasets`, and Python objects."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sft.config import splits
from sft.config.compression import plain_name
from sft.config.schema import DataKeys
from sft.config.text import open_text, remark_on_guess
from sft.data.files import arrow, tables
from sft.data.files.json_rows import read_json
from sft.data.files.paragraphs import read_paragraphs
from sft.data.files.reading import BadFile, Note, NumberedRecords, Opener
from sft.errors import UserError


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[tables.Header, Note], NumberedRecords]
    path: Path | None = None
    system_prompt: str | None = None
    """Replaces the run's, for one of `eval_sets`. Empty text means none."""
    columns: Sequence[str] | None = None
    """Likewise, it replaces `eval_data_columns`."""

    @functools.cached_property
    def digest(self) -> str:
        """A short digest of the file's content. Empty for data that is no file."""
        if self.path is None:
            return ""
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            raise UserError(f"{self.name}: cannot be read: {error}") from error


def file_source(path: Path, encoding: str | None, name: str | None = None) -> Source:
    """`name` is for a download, whose path lacks the file's ending."""
    name = name or str(path)
    return Source(name, functools.partial(_read_file, path, name, encoding), path)


def hub_sources(config: DataKeys, split: str, token: str | None) -> list[Source]:
    """JSON and CSV files are read as they are, since `datasets` would retype dates and numbers and add nulls."""
    import datasets
    from datasets.exceptions import DatasetGenerationError

    options = {"path": str(config.hf_path), "name": config.hf_name, "data_dir": config.hf_data_dir, "token": token}
    try:
        if names := _untyped_files(datasets.load_dataset_builder(**options), split):
            downloader = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
            paths: Any = downloader.download(names)
            return [
                file_source(Path(path), config.data_encoding, name) for path, name in zip(paths, names, strict=True)
            ]
        dataset = datasets.load_dataset(**options, split=split)
    except (OSError, ValueError, DatasetGenerationError) as error:
        raise UserError(
            f"hf_path={config.hf_path}: cannot load the split {split}: {error} If the data set is private or gated, "
            "run `hf auth login`."
        ) from error
    return [object_source(f"{config.hf_path}[{split}]", dataset)]


def object_source(name: str, data: Any) -> Source:
    """A list of dicts, a pandas DataFrame or a `datasets.Dataset`."""
    check_is_records(name, data)
    records = _object_records(data)
    return Source(name, lambda header, note: enumerate(records, 1))


def check_is_records(name: str, data: Any) -> None:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UserError(f"{name} must be a path, a list of dicts, a DataFrame or a Dataset, not {type(data).__name__}.")


def frame_records(frame: Any) -> Iterable[dict[Any, Any]]:
    """A DataFrame's rows, with None for what is missing."""
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return ({column: arrow.from_pandas(cell) for column, cell in record.items()} for record in records)


def _object_records(data: Any) -> Iterable[Any]:
    if hasattr(data, "column_names"):
        return arrow.from_arrow(data.with_format(None), data.features.to_dict() if data.features else {})
    return frame_records(data) if hasattr(data, "iterrows") else data


def _untyped_files(builder: Any, split: str) -> list[str]:
    """The split's files, if the data set is plain JSON or CSV with no declared types. Otherwise none."""
    if builder.name not in ("json", "csv") or builder.info.features or getattr(builder.config, "field", None):
        return []
    names: list[str] = list(builder.config.data_files.get(split, []))
    return names if all(name.endswith(splits.ENDINGS) for name in names) else []


def _read_file(path: Path, name: str, encoding: str | None, header: tables.Header, note: Note) -> NumberedRecords:
    ending = plain_name(name).lower().rpartition(".")[2]
    try:
        if ending in ("parquet", "arrow"):
            yield from arrow.read_arrow(path, ending, header.keeps_cells)
        elif ending == "xlsx":
            yield from tables.read_xlsx(path, name, header, note)
        elif ending in ("csv", "tsv"):
            yield from tables.read_csv(_opener(path, name, encoding, note), name, header, note)
        elif ending == "txt":
            yield from read_paragraphs(_opener(path, name, encoding, note))
        else:
            yield from read_json(_opener(path, name, encoding, note))
    except BadFile as error:
        raise UserError(f"{name}:{error.number}: {error}") from error
    except OSError as error:
        raise UserError(f"{name}: cannot be read: {error}") from error


def _opener(path: Path, name: str, encoding: str | None, note: Note) -> Opener:
    """Detects the encoding once, however often the reader opens the file."""
    if not encoding:
        with open_text(path, name=name) as file:
            encoding = file.encoding
        if remark := remark_on_guess(name, encoding):
            note("encoding", remark)
    return functools.partial(open_text, path, encoding, name=name)
