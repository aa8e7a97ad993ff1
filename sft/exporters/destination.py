"""The folder that an export goes to, on a disk or in an object store. It is written whole or not at all."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sft.config.urls import bucket_url
from sft.errors import RunFailed, UserError
from sft.storage import outputs, remote

# Readers know a model or an adapter by one of these files.
MARKERS = ("config.json", "adapter_config.json")
# Lists the files that an export wrote, which are the only ones that a later export may replace.
MANIFEST = ".sft-export"


def open_output(output: str, overwrite: bool, keep: Mapping[str, Path]) -> Any:
    """Returns `output` as a path, if an export may be written there. `keep` describes folders that the export reads."""
    url = bucket_url("output", output)
    try:
        path = remote.request(lambda: remote.open_url(url)) if url else Path(output).expanduser().resolve()
        for description, folder in keep.items():
            if not url and folder.resolve() == path:
                raise UserError(f"output={output} is {description}, which the export reads. Choose another.")
        _check_replaceable(path, overwrite)
    except remote.StoreError as error:
        raise UserError(f"output={output} cannot be read: {error}. Check the name and your access to it.") from error
    return path


@contextlib.contextmanager
def all_or_nothing(output: Any, overwrite: bool) -> Iterator[Path]:
    """Gives a local folder to write in, whose files go to `output` only if all goes well.

    Other exports to `output` are refused meanwhile. Ctrl-C, SIGTERM and SIGHUP raise `Interrupted`.
    """
    is_local = isinstance(output, Path)
    try:
        with (
            outputs.SignalsAsErrors() as signals,
            outputs.claimed(output) if is_local else outputs.Lease(output) as lease,
        ):
            _check_replaceable(output, overwrite)
            staging = _make_staging_folder(output)
            try:
                new = staging / "new"
                new.mkdir()
                yield new
                signals.check()
                if lease:
                    lease.check()
                if is_local:
                    signals.defer()  # Renaming takes a moment, and stopping halfway would lose the earlier export.
                _check_replaceable(output, overwrite)
                _publish(new, output)
            finally:
                signals.defer()
                shutil.rmtree(staging)
    except (OSError, SafetensorError) as error:
        advice = "Check the free space and permissions" if is_local else "Check your access, and the space in TMPDIR"
        raise RunFailed(f"Cannot write {output}: {error}. {advice}, or choose another output.") from error


def _check_replaceable(output: Any, overwrite: bool) -> None:
    if not isinstance(output, Path):
        output = remote.request(lambda: remote.open_url(str(output)))  # Drops the store's cached listings.
    if remote.request(lambda: output.exists() and not output.is_dir()):
        raise UserError(f"output={output} is a file. Give a folder.")
    names, exported = remote.request(lambda: (_names(output), _exported_files(output)))
    if names and not exported:
        raise UserError(f"output={output} holds files that no export wrote, such as {min(names)}. Choose another.")
    if exported and not overwrite:
        raise UserError(
            f"output={output} already holds an export. Choose another, or add overwrite=true to replace it."
        )


def _make_staging_folder(output: Any) -> Path:
    """Also deletes those of killed exports to `output`. The caller has claimed `output`, so none is in use."""
    if isinstance(output, Path):
        parent, prefix = output.parent, f".{output.name}.sft-staging-"
    else:
        user_and_url = hashlib.sha256(f"{os.getuid()} {output}".encode()).hexdigest()[:16]
        parent, prefix = Path(tempfile.gettempdir()), f"sft-staging-{user_and_url}-"
    for entry in parent.iterdir():
        if entry.name.startswith(prefix):
            shutil.rmtree(entry)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


def _names(folder: Any) -> set[str]:
    if not folder.is_dir():
        return set()
    # A folder that was made in the cloud console lists its own placeholder object.
    names = {entry.name for entry in folder.iterdir() if entry != folder}
    return {name for name in names if not outputs.LEASE_NAME.fullmatch(name)}


def _exported_files(folder: Any) -> set[str]:
    """The files in `folder` that an export wrote. A line of the manifest that leads out of the folder is ignored."""
    if MANIFEST not in _names(folder):
        return set()
    lines = (folder / MANIFEST).read_text().splitlines()
    return {line for line in lines if line and ".." not in line and not line.startswith("/")}


def _publish(new: Path, output: Any) -> None:
    files = [path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()]
    (new / MANIFEST).write_text("\n".join(sorted(files)))
    if not isinstance(output, Path):
        _replace_files(new, files, output, remote.upload_file)
    elif output.exists():
        _replace_files(new, files, output, shutil.move)
    else:
        new.rename(output)


def _replace_files(new: Path, files: list[str], output: Any, move: Callable[[Path, Any], Any]) -> None:
    """Other files in `output` stay. The marker goes first and comes back last, so half an export loads nowhere."""
    names, exported = remote.request(lambda: (_names(output), _exported_files(output)))
    foreign = (names - exported) & set(files)
    if foreign:
        raise UserError(f"{output / min(foreign)} was not written by an export, so it is not replaced. Move it away.")
    # Until the end the manifest lists both exports' files, so that the next export can replace a half-written one.
    joint_manifest = new.with_name("joint-manifest")
    joint_manifest.write_text("\n".join(sorted(exported | set(files))))
    move(joint_manifest, output / MANIFEST)
    for name in sorted(exported, key=lambda name: name not in MARKERS):
        remote.request(lambda name=name: (output / name).unlink(missing_ok=True))
    for name in [*sorted(files, key=lambda name: name in MARKERS), MANIFEST]:
        remote.request(lambda name=name: (output / name).parent.mkdir(parents=True, exist_ok=True))
        move(new / name, output / name)
