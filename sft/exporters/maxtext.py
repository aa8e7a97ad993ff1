"""An Orbax checkpoint for MaxText's `load_parameters_path`, with any adapters merged in."""

import functools
import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from sft.errors import UserError
from sft.exporters.transformers import TransformersExporter
from sft.models.decoder import Decoder
from sft.models.families.maxtext import MaxTextFormat, attention
from sft.models.maxtext_format import MaxTextLayout, Place, maxtext_format, places, places_by_name
from sft.models.spec import AttentionSpec, LinearScaling, Llama3Scaling, ModelSpec, MoeSpec
from sft.models.weights import lazy_arrays, merged_tensor, stored_tensors
from sft.setup.load import with_tower
from sft.setup.maxtext import EXPORTED_TREE, TOWER, MaxTextTensors, default_rope_type
from sft.storage import orbax_tree

log = logging.getLogger(__name__)

# MaxText has no keys for these constants.
LLAMA3_SCALING = Llama3Scaling(8, 1, 4, 8192)
ACTIVATIONS = {"gelu_pytorch_tanh": "gelu"}


class MaxTextExporter(TransformersExporter):
    """Beside the checkpoint it writes the config and the tokenizer, so that the folder loads here as a model."""

    library = "maxtext"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self._format.multimodal_key and self.has_seen_images:  # `_format` refuses what cannot be written.
            raise UserError("This run was trained on images, and format=maxtext holds only Gemma 3's vision tower.")

    def write(self, model: Decoder, folder: Path) -> None:
        spec, layout, tree = self._model, self._layout, folder / EXPORTED_TREE
        if different := differences(self._format, spec, layout.interleaved):
            log.warning(
                "MaxText's logits will differ from the run's, as it lacks this model's %s.", ", ".join(different)
            )
        if self.spec.base.is_wrapped and not self._holds_tower:
            log.warning("The checkpoint holds the text model only.")
        self.write_tokenizer(folder)
        self.write_config(folder, self._holds_tower)

        tensors, dtype = self._placed_tensors(model), jnp.dtype(self.dtype)
        by_array = {f"params.params.{each[0].array}": each[0] for each, _ in tensors}
        orbax_tree.create_tree(tree, by_array, {key: self._keys[key] for key in ("scan_layers", "rope_type")})
        arrays = {
            place.array: orbax_tree.create_array(tree, name, place.array_shape, dtype, place.stacked_axes)
            for name, place in by_array.items()
        }
        for each, read in tensors:
            for place, tensor in zip(each, read() if len(each) > 1 else [read()], strict=True):
                orbax_tree.write(arrays[place.array][place.index()], place.encode(tensor).astype(dtype, copy=False))

    def _placed_tensors(self, model: Decoder) -> list[tuple[list[Place], Callable[[], np.ndarray]]]:
        """What reads each tensor, and its place. One that stacks experts has a place for each."""
        base, read = self.spec.base, functools.partial(merged_tensor, model, lazy_arrays(model))
        found: list[tuple[list[Place], Callable[[], np.ndarray]]] = [
            (places(self._format, self._layout, base.spec, x), functools.partial(read, x, self.spec.options.lora.scale))
            for slots in stored_tensors(model, base.family).values()
            for x in slots
        ]
        if self._holds_tower and not base.spec.tower:  # A frozen tower is no part of `model`.
            seeing = with_tower(base, self.spec.config)
            assert seeing.files
            for name, place in places_by_name(seeing.family, self._layout, seeing.spec).items():
                if place.array.startswith(TOWER):
                    found.append(([place], functools.partial(seeing.files.read, name)))
        return found

    @property
    def _holds_tower(self) -> bool:
        return self.spec.base.is_wrapped and self._format.multimodal_key is not None

    @property
    def vocab_size(self) -> int:
        return min(self._layout.vocab_size, self._model.vocab_size)

    def commands(self, place: str, name: str) -> list[str]:
        keys = " ".join(shlex.quote(f"{key}={value}") for key, value in self._keys.items())
        tokenizer = f" tokenizer_type=huggingface tokenizer_path={place}" if self.served else ""
        path = place if place.lstrip("'").startswith("/") else f'"$PWD"/{place}'  # Orbax takes no relative path.
        return [f"python3 -m maxtext.inference.decode load_parameters_path={path}/{EXPORTED_TREE}{tokenizer} {keys}"]

    @property
    def _model(self) -> ModelSpec:
        return self.spec.base.spec

    @functools.cached_property
    def _format(self) -> MaxTextFormat:
        return maxtext_format(self.spec.base.family, self._model, "format=maxtext")

    @functools.cached_property
    def _layout(self) -> MaxTextLayout:
        config, source, size = self.spec.config, self.spec.base.files, self._model.vocab_size
        interleaved = (config.rope_type or default_rope_type(config.model, self._model)) == "llama3.1"
        if isinstance(source, MaxTextTensors):
            interleaved = source.layout.interleaved
        rows = self._format.vocab_sizes.get(size, size)
        # MaxText's Gemma 3 has no row for the image token, which is the last. Tokens that were added need theirs.
        if self.served and len(self.served.renderer.tokenizer) > rows + 1:
            rows = size
        return MaxTextLayout(len(self._format.slides) if self.request.scan_layers else 0, rows, interleaved)

    @property
    def _keys(self) -> dict[str, Any]:
        keys = model_keys(self._format, self._layout, self._model)
        return keys | {"use_multimodal": True} if self.has_seen_images else keys


def model_keys(format: MaxTextFormat, layout: MaxTextLayout, model: ModelSpec) -> dict[str, Any]:
    """The keys with which MaxText builds this model, whatever its size."""
    first, mlp, rope = attention(model), model.layers[0].mlp, _global_attention(model).rope
    keys = format.keys(model) | {
        "override_model_config": True,
        "scan_layers": bool(layout.scanned_layers),
        "base_emb_dim": model.hidden_size,
        "base_num_decoder_layers": len(model.layers) // len(format.suffixes),
        "base_num_query_heads": first.heads,
        "base_num_kv_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "base_mlp_dim": mlp.width,
        "mlp_activations": f"[{ACTIVATIONS.get(mlp.activation, mlp.activation)},linear]",
        "vocab_size": layout.vocab_size,
        "logits_via_embedding": model.tied_embeddings,
        "normalize_embedding_logits": model.embedding_scale != 1,
        "normalization_layer_epsilon": model.norm.eps,
        "rope_type": layout.rope_type,
        "rope_max_timescale": int(rope.theta),
    }
    if layout.interleaved:
        keys["rope_use_scale"] = isinstance(rope.scaling, Llama3Scaling)
    else:
        keys["rope_linear_scaling_factor"] = rope.scaling.factor if isinstance(rope.scaling, LinearScaling) else 1.0
    if isinstance(mlp, MoeSpec):
        keys |= {"num_experts": mlp.experts, "num_experts_per_tok": mlp.active, "base_moe_mlp_dim": mlp.width}
    return keys


def differences(format: MaxTextFormat, model: ModelSpec, interleaved: bool) -> list[str]:
    """What the model computes that no weights or keys can make MaxText compute."""
    first, mlp, scaling = attention(model), model.layers[0].mlp, _global_attention(model).rope.scaling
    slides = [bool(layer.mixer.window) for layer in model.layers]
    is_query_scale_stored = format.weights["self_attn.q_proj.kernel"].scale(model) != 1
    known_query_scales = (first.head_dim**-0.5, (model.hidden_size // first.heads) ** -0.5)
    has_known_scaling = scaling == LLAMA3_SCALING if interleaved else isinstance(scaling, LinearScaling)
    lacks = {
        "sliding windows": slides != [format.slides[layer % len(format.slides)] for layer in range(len(slides))],
        "RoPE scaling": scaling and not has_known_scaling,
        "query_pre_attn_scalar": not is_query_scale_stored and first.query_scale not in known_query_scales,
        "rms_norm_eps": format.fixed_norm_eps not in (None, model.norm.eps),
        "exact GELU": mlp.activation == "gelu",
        "norm_topk_prob=false": isinstance(mlp, MoeSpec) and not mlp.normalize,
        "soft cap on an untied output layer": model.logit_soft_cap and not model.tied_embeddings,
    }
    return [feature for feature, is_lacking in lacks.items() if is_lacking]


def _global_attention(model: ModelSpec) -> AttentionSpec:
    """That of a layer with no window, if there is one."""
    return attention(replace(model, layers=tuple(sorted(model.layers, key=lambda layer: bool(layer.mixer.window)))))
