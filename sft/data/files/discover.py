"""Choosing the files that a path, a folder or a glob gives to `train_file`, `eval_file` or `input_file`."""

import glob
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from sft.config import splits
from sft.config.schema import DataKeys
from sft.data.files.remote import RemoteFile, list_bucket
from sft.errors import UserError, did_you_mean

# Each key takes the files of the first of its groups of splits that has any. None is a file that is named for no split.
SPLITS_BY_KEY = {
    "train_file": [("train", None)],
    "eval_file": [("eval",), ("test",), (None,), ("train",)],
    "input_file": [("train", "eval", "test", None)],
}


def find_files(key: str, pattern: str, config: DataKeys) -> tuple[list[Path], str | None]:
    """The files for `key`, one of `SPLITS_BY_KEY`, and a remark that names any that were left out."""
    if "://" in pattern:
        streams = " streaming=true reads gs:// in place." if key != "input_file" else ""
        raise UserError(f"{key}={pattern} is a URL. Download the file, or use hf_path for a Hub data set.{streams}")
    found = splits.list_files(pattern)
    if not found:
        path = Path(pattern).expanduser()
        near = did_you_mean(str(path), map(str, path.parent.iterdir())) if path.parent.is_dir() else ""
        raise UserError(f"{key}={pattern}: no such file.{near}")
    return _choose(key, pattern, found, splits.data_files(pattern, found), config)


def find_in_bucket(key: str, url: str, config: DataKeys) -> tuple[list[RemoteFile], str | None]:
    """As `find_files`, for a `gs://` URL."""
    found = {Path(file.url.removeprefix("gs:/")): file for file in list_bucket(key, url)}
    if not found:
        raise UserError(f"{key}={url}: no such file.")
    pattern = url.removeprefix("gs:/")
    if not (glob.has_magic(pattern) or Path(pattern) in found):
        pattern = pattern.rstrip("/") + "/**"
    used, remark = _choose(key, url, list(found), splits.data_files(pattern, list(found)), config)
    return [found[path] for path in used], remark


def _choose(
    key: str, pattern: str, found: list[Path], split_of: Mapping[Path, str | None], config: DataKeys
) -> tuple[list[Path], str | None]:
    if not split_of:
        endings = ", ".join(splits.ENDINGS + splits.PLAIN_ENDINGS)
        raise UserError(f"{key}={pattern}: a data file's name must end in one of {endings}.")
    for wanted in SPLITS_BY_KEY[key]:
        if used := [file for file, split in split_of.items() if split in wanted]:
            break
    else:
        raise UserError(f"{key}={pattern} has only eval or test files. To train on one, give its own path.")

    left_out = [file for file in sorted(set(found) - set(used)) if not splits.BOOKKEEPING.fullmatch(file.name)]
    if config.train_file == config.eval_file:
        # Each key reads its own split of one folder. The remark for train_file names what neither reads.
        left_out = [] if key == "eval_file" else [file for file in left_out if split_of.get(file) != "eval"]
    images = Counter(split_of[file] for file in left_out if splits.is_image(file) and file in split_of)
    left_out = [file for file in left_out if not splits.is_image(file)]  # A data file may name the others.
    if not (left_out or images):
        return used, None
    names = [f"{file.name} ({split_of[file]} split)" if split_of.get(file) else file.name for file in left_out]
    names += [f"{count:,} images ({split or 'no'} split)" for split, count in images.items()]
    return used, f"{key}={pattern}: hidden, not data, or of another split, so left out: {', '.join(names)}."
