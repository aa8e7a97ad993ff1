"""Keeping the tokens of large files on disk, so that they take no memory and a second run skips the work."""

import dataclasses
import functools
import hashlib
import io
import json
import logging
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
from filelock import FileLock

from sft.config import code
from sft.config.schema import DataKeys
from sft.data.audit import Audit
from sft.data.dialects.formatting import load_formatter
from sft.data.examples import Examples
from sft.data.files.sources import Source
from sft.data.lengths.limits import Limits
from sft.data.tokenize import Tokenization
from sft.rendering.renderer import Renderer

log = logging.getLogger(__name__)

SMALLEST_CACHED_BYTES = 2**20
# The code that turns files into tokens, with all that it imports. A test follows the imports to keep this list whole.
PACKAGE_ROOT = Path(__file__).parent.parent
TOKEN_PACKAGES = ("data", "rendering", "config", "hf")
TOKEN_LIBRARIES = ("chardet", "jinja2", "openpyxl", "pyarrow", "tokenizers", "transformers")
FILES = ("tokens", "index.npy", "weights.npy", "audit.json", "columns.json")
TOKEN_KEYS = {"max_target_length", "sft_train_on_completion_only", "train_data_columns", "skip_bad_rows"}
TOKEN_KEYS |= {"data_encoding", "system_prompt", "use_dpo", "prompt_template", "train_image_column"}
TOKEN_KEYS |= {"formatting_func_path", "formatting_func_kwargs"}


def tokenize_once(
    sources: Sequence[Source], renderer: Renderer, config: DataKeys, chosen: Sequence[str], limits: Limits
) -> tuple[Examples, Audit, dict[str, str]]:
    """The examples, their audit and the roles of the columns. `chosen` names the columns to read, if the user did."""
    names = tuple(source.name for source in sources)
    is_local = all(source.path for source in sources)  # Other sources have no digest for the key.
    if config.data_cache_dir and is_local and sum(source.size for source in sources) >= SMALLEST_CACHED_BYTES:
        folder = Path(config.data_cache_dir).expanduser() / _key(sources, renderer, config, chosen, limits)
        try:
            if _is_whole(folder):
                return _load(folder, names)
            return _build(folder, sources, Tokenization(renderer, config, chosen, limits))
        except OSError as error:
            log.warning("Cannot use the token cache in %s (%s), so the tokens stay in memory.", folder.parent, error)
    tokenization, buffer = Tokenization(renderer, config, chosen, limits), io.BytesIO()
    index = tokenization.write(sources, buffer)
    examples = Examples(
        np.frombuffer(buffer.getbuffer(), np.int32), index, names, tokenization.weight_runs, tokenization.tiles
    )
    return examples, tokenization.audit, tokenization.columns


def _load(folder: Path, names: tuple[str, ...]) -> tuple[Examples, Audit, dict[str, str]]:
    index = np.load(folder / "index.npy")
    tokens = np.memmap(folder / "tokens", np.int32, "r") if len(index) else np.empty(0, np.int32)
    audit = Audit(**json.loads((folder / "audit.json").read_text()))
    examples = Examples(tokens, index, names, np.load(folder / "weights.npy"))
    return examples, audit, json.loads((folder / "columns.json").read_text())


def _is_whole(folder: Path) -> bool:
    if not all((folder / name).is_file() for name in (*FILES, "checksum")):
        return False
    if (folder / "checksum").read_bytes() != _checksum(folder):
        return False
    log.info("Using the tokens cached in %s", folder)
    return True


def _build(
    folder: Path, sources: Sequence[Source], tokenization: Tokenization
) -> tuple[Examples, Audit, dict[str, str]]:
    """Tokens with images are not kept, since they depend on files that the key does not cover."""
    names = tuple(source.name for source in sources)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        if _is_whole(folder):
            return _load(folder, names)  # Another process has built it meanwhile.
        if folder.exists():
            log.warning("The tokens cached in %s are damaged, and are made again.", folder)
            folder.rename(Path(temporary, "damaged"))
        log.info("Tokenizing %s", ", ".join(names))
        partial = Path(temporary, "partial")
        partial.mkdir()
        with (partial / "tokens").open("wb") as output:
            np.save(partial / "index.npy", tokenization.write(sources, output))
        np.save(partial / "weights.npy", tokenization.weight_runs)
        (partial / "audit.json").write_text(json.dumps(dataclasses.asdict(tokenization.audit)))
        (partial / "columns.json").write_text(json.dumps(tokenization.columns))
        (partial / "checksum").write_bytes(_checksum(partial))
        examples, audit, columns = _load(partial, names)  # The mapped tokens outlive their file's name.
        if not tokenization.has_read_images:
            partial.rename(folder)
        return dataclasses.replace(examples, tiles=tokenization.tiles), audit, columns


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(_digest(folder / name) for name in FILES)).hexdigest().encode()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@functools.cache
def code_digest() -> str:
    """Changes with any source file of `TOKEN_PACKAGES`, and with the version of a library in `TOKEN_LIBRARIES`."""
    digest = hashlib.sha256(repr(list(map(metadata.version, TOKEN_LIBRARIES))).encode())
    for package in TOKEN_PACKAGES:
        for path in sorted((PACKAGE_ROOT / package).rglob("*.py")):
            digest.update(_digest(path))
    return digest.hexdigest()[:16]


def _key(sources: Sequence[Source], renderer: Renderer, config: DataKeys, chosen: Sequence[str], limits: Limits) -> str:
    """A digest of everything that decides the tokens, including the code that makes them."""
    tokenizer = renderer.tokenizer
    settings = [
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        config.model_dump(include=TOKEN_KEYS),
        chosen,
        (limits.text, limits.longest_row, limits.context, limits.cuts, limits.may_branch),
        config.shares_prefixes,  # This decides whether a pair fits in a row, and whether branches are joined.
        [(source.path, source.digest, source.system_prompt, source.columns) for source in sources],
        code.code_digest(load_formatter(config)),
        renderer.processor() is None,  # A model that takes no images leaves their column unread.
        code_digest(),
    ]
    return hashlib.sha256(repr(settings).encode() + tokenizer.backend_tokenizer.to_str().encode()).hexdigest()[:32]
