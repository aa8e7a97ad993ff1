"""Where records come from: files, `datasets`, and Python objects."""

import functools
import hashlib
import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sft.config import splits
from sft.config.compression import Openable, plain_name
from sft.config.schema import DataKeys
from sft.config.text import open_text, remark_on_guess
from sft.config.units import GIB
from sft.config.urls import bucket_url
from sft.data.files import arrow, tables
from sft.data.files.discover import find_files, find_in_bucket
from sft.data.files.json_rows import read_json
from sft.data.files.paragraphs import read_paragraphs
from sft.data.files.reading import BadFile, Cursor, Note, NumberedRecords, Opener
from sft.data.files.remote import RemoteFile, explain_failure
from sft.errors import UserError

log = logging.getLogger(__name__)

# Text of this size takes over ten minutes to download and tokenize.
LARGE_DOWNLOAD_BYTES = GIB


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[tables.Header, Note], NumberedRecords]
    path: Path | None = None
    system_prompt: str | None = None
    """Replaces the run's, for one of `eval_sets`. Empty text means none."""
    columns: Sequence[str] | None = None
    """Likewise, it replaces `eval_data_columns`."""
    size: int = 0
    """The file's bytes. 0 if it is no file, or its size is not known."""
    seeking: Callable[[tables.Header, Note, Cursor], NumberedRecords] | None = None
    """For a file: `records`, with a cursor."""

    def records_from(
        self, header: tables.Header, note: Note, cursor: Cursor | None = None
    ) -> Generator[tuple[int, Any]]:
        """Close it to close the file."""
        yield from self.seeking(header, note, cursor or Cursor()) if self.seeking else self.records(header, note)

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
    read = functools.partial(_read_file, path, name, encoding)
    return Source(name, read, path, size=path.stat().st_size, seeking=read)


def remote_source(file: RemoteFile, encoding: str | None) -> Source:
    def read(header: tables.Header, note: Note, cursor: Cursor | None = None) -> NumberedRecords:
        with explain_failure(file.url):
            yield from _read_file(file, file.url, encoding, header, note, cursor)

    return Source(file.url, read, size=file.size, seeking=read)


def find_sources(key: str, pattern: str, config: DataKeys) -> tuple[list[Source], str | None]:
    """The files of a path, a folder or a glob, and a remark that names any that were left out."""
    if config.streaming and pattern.startswith("gs:/"):
        files, remark = find_in_bucket(key, str(bucket_url(key, pattern)), config)
        return [remote_source(file, config.data_encoding) for file in files], remark
    paths, remark = find_files(key, pattern, config)
    return file_sources(pattern, paths, config.data_encoding), remark


def file_sources(pattern: str, paths: list[Path], encoding: str | None) -> list[Source]:
    """A source for each file that `pattern` gave, or one for all if they are images. A subfolder names a class."""
    if not splits.is_image(paths[0]):
        return [file_source(path, encoding) for path in paths]
    root, parents = Path(pattern).expanduser(), {path.parent for path in paths}
    has_classes = len(parents) > 1 or (root.is_dir() and root not in parents)
    records = [{"image": str(path)} | ({"label": path.parent.name} if has_classes else {}) for path in paths]
    return [object_source(pattern, records)]


def hub_sources(config: DataKeys, split: str, token: str | None) -> list[Source]:
    """JSON and CSV files are read as they are, since `datasets` would retype dates and numbers and add nulls."""
    import datasets
    from datasets.exceptions import DatasetGenerationError

    options = {"path": str(config.hf_path), "name": config.hf_name, "data_dir": config.hf_data_dir, "token": token}
    try:
        builder = datasets.load_dataset_builder(**options)
        names = _untyped_files(builder, split)
        if config.streaming and names:
            return [_in_place(name, config.data_encoding, token) for name in names]
        if config.streaming:
            return _shards(f"{config.hf_path}[{split}]", datasets.load_dataset(**options, split=split, streaming=True))
        _warn_if_large(builder, split, config)
        if names:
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
    return Source(name, lambda header, note: enumerate(_object_records(data), 1))


def check_is_records(name: str, data: Any) -> None:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UserError(f"{name} must be a path, a list of dicts, a DataFrame or a Dataset, not {type(data).__name__}.")


def frame_records(frame: Any) -> Iterable[dict[Any, Any]]:
    """A DataFrame's rows, with None for what is missing."""
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return ({column: arrow.from_pandas(cell) for column, cell in record.items()} for record in records)


def _object_records(data: Any) -> Iterable[Any]:
    if hasattr(data, "column_names"):
        features = data.features.to_dict() if data.features else {}
        # Left to itself, `datasets` would open each image, and fetch those that are addresses.
        rows = arrow.stored_records(data) if "'_type': 'Image'" in repr(features) else data.with_format(None)
        return arrow.from_arrow(rows, features)
    return frame_records(data) if hasattr(data, "iterrows") else data


def _in_place(name: str, encoding: str | None, token: str | None) -> Source:
    """A file of `hf_path`, which may be a local folder."""
    if "://" not in name:
        return file_source(Path(name), encoding)
    return remote_source(RemoteFile(name, options={"token": token} if name.startswith("hf://") else {}), encoding)


def _shards(name: str, dataset: Any) -> list[Source]:
    """Each shard of an `IterableDataset` is a source, which one host can read alone."""

    def source(index: int) -> Source:
        own_name = f"{name}[shard {index}]" if dataset.num_shards > 1 else name

        def read(header: tables.Header, note: Note) -> NumberedRecords:
            with explain_failure(own_name):
                yield from enumerate(_object_records(dataset.shard(dataset.num_shards, index)), 1)

        return Source(own_name, read)

    return list(map(source, range(dataset.num_shards)))


def _warn_if_large(builder: Any, split: str, config: DataKeys) -> None:
    """By the size that the data set declares, since only a download would tell."""
    declared = (builder.info.splits or {}).get(split)
    if split == config.train_split and declared and (declared.num_bytes or 0) > LARGE_DOWNLOAD_BYTES:
        log.warning(
            "hf_path=%s has %.1f GiB to download and tokenize first. With streaming=true and steps, training starts "
            "at once.",
            config.hf_path,
            declared.num_bytes / GIB,
        )


def _untyped_files(builder: Any, split: str) -> list[str]:
    """The split's files, if the data set is plain JSON or CSV with no declared types. Otherwise none."""
    if builder.name not in ("json", "csv") or builder.info.features or getattr(builder.config, "field", None):
        return []
    names: list[str] = list(builder.config.data_files.get(split, []))
    return names if all(name.endswith(splits.ENDINGS) for name in names) else []


def _read_file(
    path: Openable, name: str, encoding: str | None, header: tables.Header, note: Note, cursor: Cursor | None = None
) -> NumberedRecords:
    ending, cursor = plain_name(name).lower().rpartition(".")[2], cursor or Cursor()
    try:
        if ending in ("parquet", "arrow"):
            yield from arrow.read_arrow(path, ending, header.keeps_cells, cursor)
        elif ending == "xlsx":
            with path.open("rb") as file:
                yield from tables.read_xlsx(file, name, header, note)
        elif ending in ("csv", "tsv"):
            yield from tables.read_csv(_opener(path, name, encoding, note), name, header, note, cursor)
        elif ending == "txt":
            yield from read_paragraphs(_opener(path, name, encoding, note), cursor)
        else:
            yield from read_json(_opener(path, name, encoding, note), cursor)
    except BadFile as error:
        raise UserError(f"{name}:{error.number}: {error}") from error
    except OSError as error:
        raise UserError(f"{name}: cannot be read: {error}") from error


def _opener(path: Openable, name: str, encoding: str | None, note: Note) -> Opener:
    """Detects the encoding once, however often the reader opens the file."""
    if not encoding:
        with open_text(path, name=name) as file:
            encoding = file.encoding
        if remark := remark_on_guess(name, encoding):
            note("encoding", remark)
    return functools.partial(open_text, path, encoding, name=name)
