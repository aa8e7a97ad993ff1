"""Reading an image as a person sees it: from a path, from bytes, from a data URL or from Python. Never from the net."""

import base64
import binascii
import functools
import hashlib
import io
import logging
import os
import re
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import xxhash
from PIL import ImageCms, ImageOps
from PIL.Image import Image

from sft.errors import UserError
from sft.rendering.conversation import BadRow
from sft.rendering.images import ImageFile

log = logging.getLogger(__name__)

# Pillow reads many more, and some by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
MOST_PIXELS, MOST_BYTES = 80_000_000, 2**28
# Images inside the data are kept in memory up to this many bytes, and then in a temporary file.
KEPT_BYTES = 2**26
# Smaller files are decoded faster than their digest is looked up.
SMALLEST_REMEMBERED_BYTES = 2**15
# The keys under which `datasets`, OpenAI, Anthropic, Gemini and Bedrock nest an image. The first that is filled counts.
SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
ADDRESS = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
BARE_BASE64 = re.compile(r"(iVBOR|/9j/|UklGR|R0lGO|Qk)[A-Za-z0-9+/\s]{32,}={0,2}\s*")
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, ImageCms.PyCMSError)


class ImageReader:
    """Checks images. It keeps no pixels, but what it takes to decode each image again."""

    def __init__(self, cache_dir: str | None = None) -> None:
        """In `cache_dir`, the digests of large images are remembered, so that a later job need not decode them."""
        self._known: dict[str, ImageFile] = {}
        self._digests = Path(cache_dir).expanduser() / "image-digests" if cache_dir else None
        self._lock = threading.Lock()
        self.was_used = False

    def read(self, given: Any, folder: Path | None) -> ImageFile:
        """Paths are relative to `folder`. If that is None, no file is read."""
        self.was_used = True
        name, source = _locate(given, folder)
        content = _read_file(source, name) if isinstance(source, Path) else source
        key = xxhash.xxh3_128_hexdigest(content)
        if key not in self._known:
            digest, size = self._describe(key, content, name)
            load = functools.partial(_read_file, source, name) if isinstance(source, Path) else self._keep(content)
            self._known[key] = ImageFile(digest, size, name, functools.partial(_open_again, load, key, name))
        return self._known[key]

    def _describe(self, key: str, content: bytes, name: str) -> tuple[str, tuple[int, int]]:
        """The digest of an image's pixels, and its size."""
        is_large = len(content) >= SMALLEST_REMEMBERED_BYTES
        entry = self._digests / _decoder_version() / key[:2] / key if self._digests and is_large else None
        if entry and entry.is_file() and (found := re.fullmatch(rb"(\d+) (\d+) (\w{32})", entry.read_bytes())):
            return found[3].decode(), (int(found[1]), int(found[2]))
        image = _decode(content, name)
        digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
        if entry:
            try:
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.write_text(f"{image.width} {image.height} {digest}")
            except OSError as error:
                log.info("The images' digests cannot be cached, so the next job decodes them again: %s", error)
                self._digests = None
        return digest, image.size

    @functools.cached_property
    def _kept(self) -> Any:
        return tempfile.SpooledTemporaryFile(KEPT_BYTES)

    def _keep(self, content: bytes) -> Callable[[], bytes]:
        with self._lock:
            start, length = self._kept.seek(0, os.SEEK_END), len(content)
            self._kept.write(content)

        def load() -> bytes:
            with self._lock:
                self._kept.seek(start)
                return self._kept.read(length)

        return load


def _locate(given: Any, folder: Path | None) -> tuple[str, Path | bytes]:
    """What to call the image in a message, and its file or the bytes of one."""
    while isinstance(given, Mapping) and (key := next((key for key in SOURCE_KEYS if given.get(key)), None)):
        given = given[key]
    if isinstance(given, Image):
        return "from Python", _encoded(given)
    if isinstance(given, bytes | bytearray):
        return "given as bytes", bytes(given)
    if not isinstance(given, str | os.PathLike):
        raise BadRow(f"an image must be a path, bytes, a data URL or a PIL image, not a {type(given).__name__}.")
    text = os.fspath(given).strip()
    if text[:5].lower() == "data:":
        return "in a data URL", _from_base64(urllib.parse.unquote(text.partition(",")[2]))
    if BARE_BASE64.fullmatch(text):
        return "in base64", _from_base64(text)
    if folder is None:
        raise BadRow("send an image as a data URL, such as data:image/png;base64,... No address or file is read.")
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    elif ADDRESS.match(text):
        raise BadRow(f"the image {text[:200]} is an address, and none is fetched. Download it, and give its path.")
    return text[:200], _find_file(text, folder)


def _find_file(text: str, folder: Path) -> Path:
    """A file that was written on Windows may have backslashes."""
    paths = [folder / os.path.expanduser(name) for name in (text, text.replace("\\", "/"))]  # noqa: PTH111 (never raises)
    if found := next(filter(os.path.isfile, paths), None):
        return found.absolute()
    raise BadRow(f"the image {str(paths[0])[:400]} is missing. A path is relative to the data file's folder.")


def _read_file(path: Path, name: str) -> bytes:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadRow(f"the image {name} has over {MOST_BYTES:,} bytes. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise BadRow(f"the image {name} cannot be read: {error}") from error


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()) + "==", altchars=b"-_")
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"an image is not valid base64: {error}.") from error


def _encoded(image: Image) -> bytes:
    output = io.BytesIO()
    _as_seen(lambda: image, "from Python").save(output, "PNG", compress_level=1)
    return output.getvalue()


def _decode(content: bytes, name: str) -> Image:
    return _as_seen(lambda: PIL.Image.open(io.BytesIO(content), formats=FORMATS), name)


def _open_again(load: Callable[[], bytes], key: str, name: str) -> Image:
    try:
        if xxhash.xxh3_128_hexdigest(content := load()) != key:
            raise BadRow(f"the image {name} has changed.")
        return _decode(content, name)
    except BadRow as error:
        raise UserError(f"Since the data was read, {error}") from error


def _as_seen(open_image: Callable[[], Image], name: str) -> Image:
    """Upright, in RGB, and on white where it is transparent. Its size is checked before any pixel is decoded."""
    too_large = f"the image {name} has over {MOST_PIXELS:,} pixels. Scale it down."
    try:
        image = open_image()
        seen = _in_rgb(ImageOps.exif_transpose(image)) if image.width * image.height <= MOST_PIXELS else None
    except PIL.Image.DecompressionBombError as error:
        raise BadRow(too_large) from error
    except PIL.Image.UnidentifiedImageError as error:
        raise BadRow(f"the image {name} is damaged, or in none of the formats {', '.join(FORMATS)}.") from error
    except DECODING_ERRORS as error:
        raise BadRow(f"the image {name} is damaged: {str(error).rstrip('.')}.") from error
    if seen is None:
        raise BadRow(too_large)
    if not (seen.width and seen.height):
        raise BadRow(f"the image {name} has no pixels.")
    seen.info.clear()  # Saved again, it must not be turned or made transparent a second time.
    return seen


def _in_rgb(image: Image) -> Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip grey of more than 8 bits to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        ranges = [65535] if image.mode.startswith("I;16") else [1, 255, 65535] if image.mode == "F" else [255, 65535]
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = PIL.Image.fromarray(np.round(values.clip(0) * (255 / white)).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")  # type: ignore (None only in place)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@functools.cache
def _decoder_version() -> str:
    return xxhash.xxh3_64_hexdigest(PIL.__version__.encode() + Path(__file__).read_bytes())
