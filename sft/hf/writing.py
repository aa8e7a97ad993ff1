"""Writing Hugging Face folders."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from sft.errors import RunFailed, UserError

SHARD_BYTES = 2 * 2**30


def check_output(output: Path, overwrite: bool, keep: Iterable[Path]) -> None:
    """`keep` lists folders that the export reads, and so must never replace."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not overwrite:
        raise UserError(f"output={output} already exists. Choose another, or add overwrite=true to replace it.")
    is_export = any((output / name).is_file() for name in ("config.json", "adapter_config.json"))
    has_folders = is_export and any(
        entry.is_dir() and entry.name != "additional_chat_templates" for entry in output.iterdir()
    )
    if not is_export or has_folders or any(path.resolve().is_relative_to(output.resolve()) for path in keep):
        raise UserError(f"output={output} holds more than an earlier export, so it is not replaced. Choose another.")


@contextlib.contextmanager
def all_or_nothing(output: Path) -> Iterator[Path]:
    """Gives a folder to write in, which becomes `output` only if all goes well."""
    output = output.resolve()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as temporary:
            (new := Path(temporary, "new")).mkdir()
            yield new
            if output.exists():
                output.rename(Path(temporary, "old"))
            new.rename(output)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Cannot write {output}: {error}. Check the free space, or choose another output.") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tokenizer(folder: Path, tokenizer: Any) -> None:
    """In the spelling that transformers 4 reads too, since serving stacks lag behind."""
    tokenizer.save_pretrained(folder)
    config = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(path, config)


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, so a transposed view would be scrambled.
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, path, metadata={"format": "pt"})


def write_sharded(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Holds one file's tensors at a time."""
    files: list[list[str]] = []
    shard: dict[str, np.ndarray] = {}
    total = held = 0

    def flush() -> None:
        write_tensors(folder / str(len(files)), shard)
        files.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        shard[name], held, total = tensor, held + tensor.nbytes, total + tensor.nbytes
    flush()

    if len(files) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, names in enumerate(files):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(files):05}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
