"""LoRA adapters, through qwix."""

import re

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

from sft.config import LoraConfig
from sft.errors import UserError
from sft.models import quantized
from sft.models.attention import View
from sft.models.basic import Linear
from sft.models.decoder import Layer
from sft.models.spec import ModelSpec
from sft.models.tiled import Places

# So that a pattern written for MaxText picks the same projections.
MAXTEXT_NAMES = {
    "self_attn/q_proj": "self_attention/query",
    "self_attn/k_proj": "self_attention/key",
    "self_attn/v_proj": "self_attention/value",
    "self_attn/o_proj": "self_attention/out",
    "mlp/gate_proj": "mlp/wi_0",
    "mlp/up_proj": "mlp/wi_1",
    "mlp/down_proj": "mlp/wo",
}


def chosen_projections(spec: ModelSpec, config: LoraConfig) -> list[str]:
    """The paths, within a layer, that get adapters. qwix would let a pattern match nothing, and all weights train."""
    paths = sorted({path for layer in set(spec.layers) for path in _projections(Layer(spec, layer))})
    try:
        pattern = re.compile(config.lora_module_path or "")
    except re.error as error:
        raise UserError(f"lora.lora_module_path={config.lora_module_path}: bad regular expression: {error}.") from error

    def matches(path: str) -> bool:
        names = [path, path.replace("/", "."), f"decoder/layers/{MAXTEXT_NAMES.get(path, path)}"]
        return any(pattern.search(name) for name in names)

    if chosen := list(filter(matches, paths)):
        return chosen
    raise UserError(f"lora.lora_module_path={config.lora_module_path} matches none of: {', '.join(paths)}.")


def adapt(layer: Layer, hidden_size: int, projections: list[str], config: LoraConfig) -> Layer:
    """Changes one layer that is still only shapes. Its stacked copies then all have adapters."""
    if set(projections) & set(_projections(layer)):
        layer = _add_adapters(layer, hidden_size, projections, config)
    if config.lora_weight_qtype:
        for linear in _projections(layer).values():
            quantized.hold_quantized(linear, config.lora_weight_qtype)
    return layer


def _add_adapters(layer: Layer, hidden_size: int, projections: list[str], config: LoraConfig) -> Layer:
    provider = qwix.LoraProvider(module_path="|".join(projections), rank=config.lora_rank, alpha=config.alpha)
    structures = []

    def trace(layer: Layer) -> nnx.State:
        places = Places(*jnp.zeros((3, 1, 1), jnp.int32))
        inputs = jnp.zeros((1, 1, hidden_size)), View.of(layer.spec.attention, places, places)
        structure, state = nnx.split(qwix.apply_lora_to_model(layer, provider, *inputs, rngs=nnx.Rngs(0)))
        structures.append(structure)
        return state

    # The one-token trace that qwix needs is not laid out on any mesh.
    with jax.set_mesh(None):
        state = jax.eval_shape(trace, layer)
    return nnx.merge(structures[0], state)


def _projections(layer: Layer) -> dict[str, Linear]:
    return {"/".join(map(str, path)): module for path, module in nnx.iter_modules(layer) if isinstance(module, Linear)}
