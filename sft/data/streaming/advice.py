"""Suggesting `streaming=true` for data that would take long to tokenize."""

import io
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from sft.config.compression import plain_name
from sft.data.files.sources import Source
from sft.data.files.tables import Header
from sft.data.streaming.sample import take_sample
from sft.data.tokenize import Tokenization

log = logging.getLogger(__name__)

LONG_SECONDS = 600
# Less data than this is not timed.
SMALLEST_TIMED_BYTES = 2**26
# About how many times smaller text gets in a compressed or Parquet file.
COMPRESSION = 3


def suggest_streaming(sources: Sequence[Source], header: Header, tokenization: Tokenization) -> None:
    """Times the first records, and warns if all of them would take more than `LONG_SECONDS`."""
    size = sum(source.size * (COMPRESSION if _is_compressed(source.name) else 1) for source in sources)
    if size < SMALLEST_TIMED_BYTES:
        return
    sample = take_sample(sources, [range(len(sources))], header)
    started = time.perf_counter()
    # An image's path is relative to its data file.
    tokenization.write([replace(x, path=y.path) for x, y in zip(sample.sources, sources, strict=True)], io.BytesIO())
    seconds = (time.perf_counter() - started) * size / max(sample.size, 1)
    if seconds > LONG_SECONDS and not tokenization.has_read_images:
        log.warning(
            "Tokenizing the training data takes about %.0f minutes, unless its tokens are cached. With streaming=true "
            "and steps, training starts at once.",
            seconds / 60,
        )


def _is_compressed(name: str) -> bool:
    return plain_name(name) != name or name.lower().endswith((".parquet", ".xlsx"))
