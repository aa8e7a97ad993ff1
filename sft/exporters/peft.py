"""The LoRA adapters alone, as peft stores them."""

import logging
import shlex
from pathlib import Path

import jax.numpy as jnp

from sft.exporters import files
from sft.exporters.exporter import Exporter
from sft.hf.hub import ADAPTER_CONFIG, ADAPTER_FILE, Repository
from sft.hf.tensors import TensorFiles
from sft.models.decoder import Decoder
from sft.models.peft_format import PeftFormat
from sft.setup.load import lazy_model
from sft.setup.maxtext import checkpoint_path

log = logging.getLogger(__name__)

# The values that vLLM takes as a limit on the rank.
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class PeftExporter(Exporter):
    library = "peft"

    def write(self, model: Decoder, folder: Path) -> None:
        config, lora = self.spec.config, self.spec.options.lora
        adapter = self._format(model)
        if lora.lora_weight_qtype:
            log.warning("This adapter was trained on a quantized base. On the original it scores a little differently.")
        tensors = {name: x.astype(jnp.dtype(self.dtype)) for name, x in adapter.tensors().items()}
        self.write_tokenizer(folder, ends_turns=True)
        if self.has_seen_images:
            self.write_processor(folder)
        files.write_tensors(folder / ADAPTER_FILE, tensors)
        content = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            # No Hugging Face model has the weights of a MaxText checkpoint, so a reader must not choose one by itself.
            "base_model_name_or_path": None if checkpoint_path(config) else Repository.of_model(config).location,
            "revision": config.revision,
            "r": lora.lora_rank,
            "lora_alpha": lora.alpha if lora.alpha % 1 else int(lora.alpha),  # Ollama reads only an integer.
            "lora_dropout": lora.lora_dropout,
            "use_rslora": lora.use_rslora,
            "use_dora": lora.use_dora,
        }
        files.write_json(folder / ADAPTER_CONFIG, content | adapter.targets())

    def commands(self, place: str, name: str) -> list[str]:
        options, base = self.spec.options, Repository.of_model(self.spec.config)
        if checkpoint_path(self.spec.config):
            model = f"model={shlex.quote(base.location)} load_parameters_path=CHECKPOINT"
            return [f"sft serve {model} lora.lora_restore_path={place}", "# Its base is the run's MaxText checkpoint."]
        max_rank = next((rank for rank in VLLM_RANKS if rank >= options.lora.lora_rank), None)
        refused = {"DoRA": options.lora.use_dora, "trained token rows": options.token_rows, "this rank": not max_rank}
        if reason := next((reason for reason, holds in refused.items() if holds), None):
            return [f"sft serve model={place}", f"# vLLM refuses an adapter with {reason}. Export it merged for vLLM."]
        revision = f" --revision {shlex.quote(base.revision)}" if base.revision else ""
        lora_flags = f"--enable-lora --max-lora-rank {max_rank} --lora-modules {name}={place}"
        own_files = f"--tokenizer {place} --generation-config {place}"
        return [f"vllm serve {shlex.quote(base.location)}{revision} {own_files} {lora_flags}"]

    def python(self, folder: str) -> list[str]:
        if checkpoint_path(self.spec.config):
            return []
        loading = [f"model = peft.AutoPeftModelForCausalLM.from_pretrained({folder!r})"]
        if self.has_seen_images or self.spec.base.family.text_module != "language_model":
            loading = [
                f"base = peft.PeftConfig.from_pretrained({folder!r}).base_model_name_or_path",
                "model = transformers.AutoModelForImageTextToText.from_pretrained(base)",
                f"model = peft.PeftModel.from_pretrained(model, {folder!r})",
            ]
        return [
            "import peft, transformers",
            *loading,
            "# peft keeps the base model's stop tokens. These include the end of a turn.",
            f"model.generation_config = transformers.GenerationConfig.from_pretrained({folder!r})",
        ]

    def read_back(self, folder: Path) -> Decoder:
        model = lazy_model(self.spec.base, self.spec.options)
        self._format(model).fill(TensorFiles([folder / ADAPTER_FILE], "The export"))
        return model

    def _format(self, model: Decoder) -> PeftFormat:
        return PeftFormat(model, self.spec.base.family, self.spec.base.is_wrapped)
