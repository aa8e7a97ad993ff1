"""Finding a model's files. Nothing is downloaded until it is asked for."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
from huggingface_hub import errors as hub_errors

from sft.config.presets import presets
from sft.errors import UserError, did_you_mean

OPTIONAL_FILES = ("model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer.model")


@dataclass(frozen=True)
class Repository:
    """A Hub id or a local folder, and the `key=value` that named it."""

    location: str
    setting: str
    is_local: bool

    @classmethod
    def find(cls, key: str, value: str) -> "Repository":
        setting = f"{key}={value}"
        if value in presets():
            return cls(presets()[value].repo or value, setting, is_local=False)
        path = Path(value).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()), setting, is_local=True)
        if path.is_file():
            raise UserError(f"{setting} is a file. Give the folder that holds it.")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value):
            raise UserError(
                f"{setting} is not a folder, a Hub id (owner/name) or a preset.{did_you_mean(value, presets())} "
                f"Presets: {', '.join(presets())}."
            )
        return cls(value, setting, is_local=False)

    def file(self, name: str) -> Path | None:
        """The file's local path, after downloading it if need be; None if there is no such file."""
        if self.is_local:
            path = Path(self.location, name)
            return path if path.is_file() else None
        with self._explain_refusal():
            try:
                return Path(huggingface_hub.hf_hub_download(self.location, name))
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.LocalEntryNotFoundError:
                # Offline, a model that is in the cache is taken as it lies there.
                is_cached = isinstance(huggingface_hub.try_to_load_from_cache(self.location, "config.json"), str)
                if is_cached and name in OPTIONAL_FILES:
                    return None
                raise

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        try:
            return None if path is None else json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON: {error}.") from error

    def hf_config(self) -> dict[str, Any]:
        content = self.read_json("config.json")
        if content is None:
            raise UserError(f"{self.setting} has no config.json, so it is not a Hugging Face model.")
        if content.get("model_type") == "gemma3":
            # Only the language model of a multimodal checkpoint is trained; see `tensors.text_model_name`.
            dtype = content.get("dtype") or content.get("torch_dtype")
            return content["text_config"] | {
                "model_type": "gemma3_text",
                "architectures": ["Gemma3ForCausalLM"],
                "dtype": dtype,
            }
        return content

    def weight_files(self) -> list[Path]:
        index_name, single_name = "model.safetensors.index.json", "model.safetensors"
        if single := self.file(single_name):
            return [single]
        index = self.read_json(index_name)
        if index is None:
            raise UserError(
                f"{self.setting} has no {single_name} or {index_name}. Other formats are not read: load the model in "
                "transformers and call save_pretrained."
            )
        files = {name: self.file(name) for name in sorted(set(index["weight_map"].values()))}
        if missing := [name for name, path in files.items() if path is None]:
            raise UserError(f"{self.setting} lacks {', '.join(missing)}, which {index_name} lists.")
        return [path for path in files.values() if path]

    @contextlib.contextmanager
    def _explain_refusal(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, hub_errors.LocalEntryNotFoundError) as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            problem = (
                f"the Hub answered {status}" if status else "the Hub cannot be reached, and there is no cached copy"
            )
            raise UserError(
                f"{self.setting}: cannot get {self.location}: {problem}. Check the name and the connection. If the "
                f"model is gated, accept its licence at https://huggingface.co/{self.location} and then run "
                "`hf auth login` (or set HF_TOKEN). A local folder works too."
            ) from error


def known_config(model: str) -> dict[str, Any]:
    """A model's `config.json` at the least cost: a preset's is known offline."""
    return presets()[model].hf_config if model in presets() else Repository.find("model", model).hf_config()
