"""A whole model for transformers and vLLM, with any adapters merged in."""

import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from sft.exporters import files
from sft.exporters.exporter import Exporter
from sft.exporters.files import LazyTensor
from sft.hf.tensors import DTYPES
from sft.models.decoder import Decoder
from sft.models.families import text_only_config
from sft.models.families.common import HfConfig
from sft.models.families.parts import fuse
from sft.models.weights import Slot, hf_shapes, lazy_arrays, merged_tensor, stored_tensors
from sft.setup.load import lazy_model
from sft.setup.resolve import resolve, with_weights
from sft.setup.settings import for_reading_back

# transformers 4 has no such models, so they need none of its keys.
ONLY_IN_TRANSFORMERS_5 = ("gemma4", "qwen3_5", "ministral3")


class TransformersExporter(Exporter):
    library = "transformers"

    def write(self, model: Decoder, folder: Path) -> None:
        self.write_tokenizer(folder)
        files.write_sharded(folder, self._tensors(model))
        self.write_config(folder, self.spec.base.is_wrapped)
        if self._ollama_imports:
            context = (self.spec.base.family.defaults | self.spec.base.hf_config).get("max_position_embeddings")
            self.write_modelfile(folder, ".", context or self.trained_length)

    def write_config(self, folder: Path, is_multimodal: bool) -> None:
        base = self.spec.base
        given = base.hf_config if is_multimodal else text_only_config(base.published_config)
        config = self._as_written(whole_config(given, base.family.defaults))
        if is_multimodal:
            config = self._as_written(base.published_config) | {"text_config": config}
            self.write_processor(folder)
        files.write_json(folder / "config.json", config)

    def commands(self, place: str, name: str) -> list[str]:
        vllm = f"vllm serve {place} --dtype {self.vllm_dtype}"
        if self._ollama_imports:
            return [vllm, f"ollama create {name} -f {place}/Modelfile && ollama run {name}"]
        if self.has_seen_images:
            return [vllm]
        return [vllm, "# Ollama cannot import this folder. For Ollama, export with format=gguf."]

    @property
    def vllm_dtype(self) -> str:
        return "bfloat16" if self.dtype in self.spec.base.family.vllm_refuses else self.dtype

    @property
    def _ollama_imports(self) -> bool:
        if not (self.served and self.spec.base.family.ollama_imports):
            return False
        # Ollama reads a SentencePiece vocabulary only from SentencePiece's own file.
        is_sentencepiece = getattr(self.served.renderer.tokenizer.backend_tokenizer.model, "byte_fallback", False)
        return not is_sentencepiece or bool(self.served.tokenizer_source.file("tokenizer.model"))

    def _as_written(self, config: dict[str, Any]) -> dict[str, Any]:
        """Quantized weights are written decoded. Older readers know the precision as `torch_dtype`."""
        config = {key: value for key, value in config.items() if key not in ("quantization_config", "_name_or_path")}
        is_tied = self.spec.base.spec.tied_embeddings
        return config | {"dtype": self.dtype, "torch_dtype": self.dtype, "tie_word_embeddings": is_tied}

    def read_back(self, folder: Path) -> Decoder:
        settings = for_reading_back(self.spec.settings, folder)
        spec = with_weights(resolve(settings, self.spec.devices, trains=False))
        return lazy_model(spec.base, spec.options)

    def _tensors(self, model: Decoder) -> dict[str, LazyTensor]:
        """The tensors that came in, by the names that they came with."""
        base, arrays, shapes, found = self.spec.base, lazy_arrays(model), hf_shapes(model, self.spec.base.family), {}

        def read(slots: list[Slot]) -> np.ndarray:
            return fuse([(x.part, merged_tensor(model, arrays, x, self.spec.options.lora.scale)) for x in slots])

        for name, slots in stored_tensors(model, base.family).items():
            # A routing bias is not a parameter: rounding it would change which experts are chosen.
            dtype = jnp.dtype(self.dtype if isinstance(slots[0].variable, nnx.Param) else "float32")
            key = base.files.tensors[name].key if base.files else name
            found[key] = LazyTensor(shapes[name], dtype, functools.partial(read, slots))
        if base.files:
            for x in base.files.others.values():
                found[x.key] = LazyTensor(x.shape, np.dtype(DTYPES[x.dtype]), functools.partial(base.files.values, x))
        return found


def whole_config(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The config with what transformers would assume spelled out, and RoPE also in the keys of transformers 4."""
    if str(given["model_type"]).startswith(ONLY_IN_TRANSFORMERS_5):
        return {key: value for key, value in defaults.items() if not key.startswith(("rope", "partial"))} | given
    config = HfConfig(whole := defaults | given, "")
    if not given.get("rope_parameters") or given.get("rope_scaling"):
        return whole
    rope = dict(config.for_layers("full_attention").rope_keys().values)
    older = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if rope.get(key) is not None}
    if "rope_local_base_freq" in whole:
        older["rope_local_base_freq"] = config.for_layers("sliding_attention").rope_keys()["rope_theta"]
    if rope["rope_type"] == "longrope":  # transformers 4 takes exactly these three.
        older["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    elif rope["rope_type"] != "default":
        written = config.for_layers("full_attention")["rope_parameters"]
        older["rope_scaling"] = {key: value for key, value in written.items() if key not in older}
    return whole | older
