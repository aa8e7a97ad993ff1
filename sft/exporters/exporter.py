"""The interface of an export format."""

import abc
import copy
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sft.exporters import files, modelfile
from sft.exporters.request import Request
from sft.hf.hub import PROCESSOR_FILES, Repository
from sft.hf.processors import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE
from sft.models.decoder import Decoder
from sft.rendering.renderer import Renderer
from sft.rendering.template_text import with_constant
from sft.setup.run_spec import RunSpec


@dataclass(frozen=True)
class Served:
    """What a server needs besides the weights."""

    renderer: Renderer
    generation_config: dict[str, Any]
    tokenizer_source: Repository
    """Where the run's tokenizer first came from."""


@dataclass(frozen=True)
class Exporter(abc.ABC):
    """Writes a run's weights in `dtype`. The export job compares what `read_back` gives with the run's own logits.

    A model that the format cannot hold is refused on construction, before any weight is read. The models that
    go in and come out have a `LazyArray` for each value, so only one tensor needs to be in memory.
    """

    spec: RunSpec
    dtype: str
    served: Served | None
    """None if the run had no tokenizer."""
    request: Request
    library: ClassVar[str]
    """What opens the export, for the model card."""

    @abc.abstractmethod
    def write(self, model: Decoder, folder: Path) -> None:
        """Writes all but the model card."""

    @abc.abstractmethod
    def read_back(self, folder: Path) -> Decoder:
        """The model in the written files."""

    @abc.abstractmethod
    def commands(self, place: str, name: str) -> list[str]:
        """Shell commands that serve the export in the folder `place`, which is already quoted."""

    def python(self, folder: str) -> list[str]:
        """Lines that load the export, where the library's usual call is not enough."""
        return []

    @property
    def vocab_size(self) -> int:
        """How many tokens' rows the export holds."""
        return self.spec.base.spec.vocab_size

    @property
    def trained_length(self) -> int:
        return max(self.spec.job.trained_length or 0, self.spec.config.row_length)

    @property
    def has_seen_images(self) -> bool:
        """A run that has images in its data always records their size."""
        return bool(self.spec.config.max_image_size) and self.spec.base.hf_config is not self.spec.base.published_config

    def write_processor(self, folder: Path) -> None:
        """The base model's files, changed so that transformers resizes an image as the run did."""
        repository = Repository.of_model(self.spec.config)
        for name in PROCESSOR_FILES:
            if path := repository.file(name):
                shutil.copyfile(path, folder / name)
        may_differ = self.has_seen_images or self.spec.base.adapter
        if may_differ and self.served and (processor := self.served.renderer.processor()):
            files.write_json(folder / IMAGE_PROCESSOR_FILE, processor.settings)
            if "image_processor" in (whole := repository.read_json(PROCESSOR_FILE) or {}):
                files.write_json(folder / PROCESSOR_FILE, whole | {"image_processor": processor.settings})

    def write_tokenizer(self, folder: Path, ends_turns: bool = False) -> None:
        """With `ends_turns`, the token that ends a turn becomes `eos_token`, for readers that stop only on that."""
        if self.served:
            tokenizer, template = (
                self.served.renderer.tokenizer,
                self.served.renderer.served_template(self.has_seen_images),
            )
            end_of_turn = tokenizer.convert_ids_to_tokens(self.served.generation_config["eos_token_id"][0])
            if ends_turns and end_of_turn != tokenizer.eos_token:
                template = with_constant(template, "eos_token", tokenizer.eos_token or "")
                tokenizer = copy.deepcopy(tokenizer)
                tokenizer.eos_token = end_of_turn
            files.write_tokenizer(folder, tokenizer, template)
            files.write_json(folder / "generation_config.json", self.served.generation_config)
            # The converters of llama.cpp and Ollama need it for Gemma and Mistral.
            if path := self.served.tokenizer_source.file("tokenizer.model"):
                shutil.copyfile(path, folder / "tokenizer.model")

    def write_modelfile(self, folder: Path, source: str, context: int) -> None:
        if self.served:
            context = min(context, max(self.trained_length, modelfile.USUAL_CONTEXT))
            text = modelfile.modelfile(
                source, self.served.renderer, self.served.generation_config["eos_token_id"], context
            )
            (folder / "Modelfile").write_text(text, encoding="utf-8")
