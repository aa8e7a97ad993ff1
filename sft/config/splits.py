"""Finding the data files of a folder or a glob, and the split that each is named for."""

import glob
import os
import re
from pathlib import Path

from sft.config.compression import CODECS

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TEXT_ENDINGS = (".jsonl", ".json", ".ndjson", ".csv", ".tsv")
ENDINGS = (
    *(ending + compression for compression in ("", *CODECS) for ending in TEXT_ENDINGS),
    ".parquet",
    ".xlsx",
    ".arrow",
)
# In a folder, these are data only if nothing else is: they are more often notes.
PLAIN_ENDINGS = tuple(".txt" + compression for compression in ("", *CODECS))
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# What `datasets` keeps beside its data.
BOOKKEEPING = re.compile(r"(state|dataset_info|dataset_infos|dataset_dict)\.json|cache-.*\.arrow")


def list_files(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob names, in name order. Hidden files and Excel's locks are left out."""
    if (path := Path(pattern).expanduser()).is_file():
        return [path]
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    return sorted(match for match in matches if match.is_file() and not match.name.startswith((".", "~$")))


def data_files(pattern: str, files: list[Path]) -> dict[Path, str | None]:
    """Those of `files` that hold data, each with the split that its name or its folder's says, if any."""
    path = Path(pattern).expanduser()
    if files == [path]:
        return {path: None} if path.name.lower().endswith(ENDINGS + PLAIN_ENDINGS + IMAGE_ENDINGS) else {}
    root = path if path.is_dir() else Path(re.split(r"[*?[]", str(path))[0].rpartition(os.sep)[0] or path.anchor)
    parts = {file: file.relative_to(root).parts for file in files if not BOOKKEEPING.fullmatch(file.name)}
    visible = [file for file in parts if not any(part.startswith((".", "__MACOSX")) for part in parts[file])]
    usable = [file for file in visible if file.name.lower().endswith(ENDINGS)]
    plain = [file for file in visible if file.name.lower().endswith(PLAIN_ENDINGS)]
    images = list(filter(is_image, visible))
    if not usable and len(images) > len(plain):
        # An image's own folder names its class, which may be a word such as train.
        return {file: _split(parts[file][:-2]) for file in images}
    return {file: _split(parts[file]) for file in usable or plain}


def is_image(file: Path) -> bool:
    return file.name.lower().endswith(IMAGE_ENDINGS)


def has_eval_split(pattern: str) -> bool:
    """Whether `pattern` names files for eval beside files to train on."""
    splits = set(data_files(pattern, list_files(pattern)).values())
    return "eval" in splits and bool(splits & {"train", None})


def _split(parts: tuple[str, ...]) -> str | None:
    words = [word for part in parts for word in re.findall(r"[a-z]+", part.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else None
