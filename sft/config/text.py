"""Opening a user's text file, whatever its encoding: data, settings, a system prompt or a chat template."""

import codecs
import contextlib
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import chardet

from sft.config.compression import Openable, open_bytes
from sft.errors import UserError

log = logging.getLogger(__name__)

# The encoding is detected from this much of a file's start.
SAMPLE_BYTES = 2**22
# Ordinary ASCII text can look like these 7-bit encodings.
EXCLUDED_ENCODINGS = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")
# chardet's confidence is no probability. A right guess for a line or two of text scores 0.01 to 0.1, and a guess for
# text that no code page explains mostly scores below this.
LEAST_CONFIDENCE = 0.005
NON_ASCII = re.compile(rb"[\x80-\xff]+")


@contextlib.contextmanager
def open_text(
    path: str | Openable,
    encoding: str | None = None,
    *,
    name: str | None = None,
    encoding_key: str | None = "data_encoding",
) -> Iterator[TextIO]:
    """The file's text, decompressed, with no byte order mark and with `\\n` for every newline.

    With no `encoding`, it is detected. A failure to open or to read the file is a `UserError`, which offers
    `encoding_key` if a key sets this file's encoding. `name` is for a download, whose path lacks the file's ending.
    """
    name = name or str(path)
    if isinstance(path, str | Path):
        path = Path(path).expanduser()
    try:
        if not encoding:
            with open_bytes(path, name) as file:
                encoding = _detect_encoding(file.read(SAMPLE_BYTES))
        with open_bytes(path, name) as file:
            _skip_byte_order_mark(file, encoding)
            with io.TextIOWrapper(file, encoding) as text:
                yield text
    except UnicodeError as error:
        advice = "Save it as UTF-8"
        if encoding_key:
            advice += f", or name its encoding, such as {encoding_key}=cp1252"
        raise UserError(f"{name}: cannot be read: {error}. {advice}.") from error
    except OSError as error:
        reason = error.strerror or f"cannot be read: {error}"
        raise UserError(f"{name}: {reason}.") from error


def read_text(path: str | Path, encoding: str | None = None, *, encoding_key: str | None = "data_encoding") -> str:
    """All that `open_text` gives. Logs a warning if a code page was guessed."""
    with open_text(path, encoding, encoding_key=encoding_key) as file:
        if not encoding and (remark := remark_on_guess(str(path), file.encoding, encoding_key)):
            log.warning("%s", remark)
        return file.read()


def remark_on_guess(name: str, detected: str, encoding_key: str | None = "data_encoding") -> str | None:
    """What to tell the user of a detected encoding. None for Unicode, which is no guess."""
    if detected.startswith("utf"):
        return None
    way_out = f"set {encoding_key}" if encoding_key else "save it as UTF-8"
    return f"{name}: not UTF-8, so it is read as {detected.title()}. If that is wrong, {way_out}."


def _skip_byte_order_mark(file: io.BufferedReader, encoding: str) -> None:
    """Codecs such as `utf-16` read the mark themselves. `utf-8` and `utf-16-le` would leave it in the text."""
    mark = "\ufeff".encode(encoding, errors="ignore")
    if file.peek(len(mark)).startswith(mark):
        file.read(len(mark))


def _detect_encoding(sample: bytes) -> str:
    """Raises `UnicodeError` in place of a guess that would garble the text."""
    found = chardet.detect(
        sample,
        max_bytes=SAMPLE_BYTES,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=EXCLUDED_ENCODINGS,
        no_match_encoding=None,
    )
    # chardet names no encoding for text with control characters. Decoding is strict, so UTF-8 garbles nothing.
    encoding = (found["encoding"] or "ascii").lower()
    if encoding == "ascii" or encoding.startswith("utf"):
        return encoding.replace("ascii", "utf-8")
    _refuse_damaged_utf8(sample)
    if found["confidence"] < LEAST_CONFIDENCE:
        raise UnicodeError("it is not UTF-8, and its encoding is unclear")
    return encoding


def _refuse_damaged_utf8(sample: bytes) -> None:
    """One stray byte makes chardet rule UTF-8 out, and any code page would garble the rest of such a file.

    Whole runs of non-ASCII bytes are judged, since single characters of a double-byte code page are often valid UTF-8.
    """
    valid_bytes, stray_bytes, first_stray = 0, 0, None
    for run in NON_ASCII.finditer(sample):
        if run[0].decode(errors="ignore").encode() == run[0]:
            valid_bytes += len(run[0])
        else:
            stray_bytes += len(run[0])
            first_stray = run.start() if first_stray is None else first_stray
    if stray_bytes and (valid_bytes > stray_bytes or sample.startswith(codecs.BOM_UTF8)):
        line = sample.count(b"\n", 0, first_stray) + 1
        raise UnicodeError(f"it is mostly UTF-8, but line {line} has bytes of another encoding")
