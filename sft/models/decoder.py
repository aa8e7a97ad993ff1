"""The decoder: an embedding, scanned groups of layers, and an output layer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sft.models import rope
from sft.models.attention import Attention
from sft.models.basic import RMSNorm, parameter, soft_cap
from sft.models.mlp import Mlp
from sft.models.spec import LayerGroup, LayerSpec, ModelSpec
from sft.models.tiled import SAVED_NAME, Places
from sft.sharding import constrain, logical_axes

RESIDUAL_AXES = ("activation_batch", "activation_length", "activation_embed")
REMAT_POLICIES = {
    "none": None,
    "minimal": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(SAVED_NAME),
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Layer(nnx.Module):
    def __init__(self, model: ModelSpec, spec: LayerSpec) -> None:
        def norm() -> RMSNorm:
            return RMSNorm(model.hidden_size, model.norm)

        self.spec = spec
        self.attention_norm = norm()
        self.self_attn = Attention(model.hidden_size, spec.attention)
        self.attention_output_norm = norm() if spec.output_norms else None
        self.mlp_norm = norm()
        self.mlp = Mlp(model.hidden_size, spec.mlp)
        self.mlp_output_norm = norm() if spec.output_norms else None

    def __call__(
        self, x: Float[Array, "batch length embed"], places: Places, rotation: rope.Rotation
    ) -> Float[Array, "batch length embed"]:
        def add(x: Array, y: Array, norm: RMSNorm | None) -> Array:
            y = constrain(y, *RESIDUAL_AXES)
            return constrain(x + (y if norm is None else norm(y)), *RESIDUAL_AXES)

        x = add(x, self.self_attn(self.attention_norm(x), places, rotation), self.attention_output_norm)
        return add(x, self.mlp(self.mlp_norm(x)), self.mlp_output_norm)


class ScannedGroup(nnx.Module):
    """One `Layer` for each place in the group's pattern, whose parameters have a leading `layers` axis."""

    def __init__(self, spec: LayerGroup, layers: list[Layer]) -> None:
        self.spec = spec
        self.layers = nnx.List(layers)
        for _, variable in nnx.to_flat_state(nnx.state(self.layers)):
            variable.set_metadata(out_sharding=("layers", *logical_axes(variable)))
            variable.set_raw_value(jax.ShapeDtypeStruct((spec.repeats, *variable.shape), variable.dtype))

    def __call__(self, x: Array, places: Places, remat_policy: str) -> Array:
        rotations = [rotation_for(layer, places) for layer in self.spec.pattern]

        # Defined anew in each call: a reused function would keep the axis rules that it was first traced under.
        def run_layer(layer: Layer, x: Array, rotation: rope.Rotation) -> Array:
            return _cast_matrices(layer, x.dtype)(x, places, rotation)

        if policy := REMAT_POLICIES[remat_policy]:
            run_layer = jax.checkpoint(run_layer, policy=policy, prevent_cse=self.spec.repeats == 1)

        def run_pattern(x: Array, layers: list[Layer]) -> tuple[Array, None]:
            for layer, rotation in zip(layers, rotations, strict=True):
                x = run_layer(layer, x, rotation)
            return x, None

        return jax.lax.scan(run_pattern, x, list(self.layers))[0]


class Decoder(nnx.Module):
    """Starts with shapes in place of weights; `sft.weights` fills them.

    `adapt` may change each layer before it is stacked, as LoRA does.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        dtype: str = "float32",
        remat_policy: str = "minimal",
        adapt: Callable[[Layer], Layer] = lambda layer: layer,
    ) -> None:
        self.spec, self.dtype, self.remat_policy = spec, dtype, remat_policy
        table = (spec.vocab_size, spec.hidden_size), ("vocab", "embed")
        self.embedding = parameter(*table)
        self.groups = nnx.List(
            [ScannedGroup(group, [adapt(Layer(spec, layer)) for layer in group.pattern]) for group in spec.groups]
        )
        self.final_norm = RMSNorm(spec.hidden_size, spec.norm)
        self.lm_head = None if spec.tied_embeddings else parameter(*table)

    def __call__(
        self,
        decoder_input_tokens: Int[Array, "batch length"],
        decoder_positions: Int[Array, "batch length"],
        decoder_segment_ids: Int[Array, "batch length"] | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """Logits for every token. Training takes `hidden_states` to `sft.loss` instead, which never holds them all."""
        hidden = self.hidden_states(decoder_input_tokens, decoder_positions, decoder_segment_ids)
        table = self.output_table.astype(hidden.dtype)
        logits = jnp.einsum("ble,ve->blv", hidden, table, preferred_element_type=jnp.float32)
        logits = constrain(logits, "activation_batch", "activation_length", "activation_vocab")
        return soft_cap(logits, self.spec.logit_soft_cap)

    def hidden_states(
        self,
        decoder_input_tokens: Int[Array, "batch length"],
        decoder_positions: Int[Array, "batch length"],
        decoder_segment_ids: Int[Array, "batch length"] | None = None,
    ) -> Float[Array, "batch length embed"]:
        tokens = jnp.asarray(decoder_input_tokens)
        places = Places(
            order=jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1),
            position=jnp.asarray(decoder_positions, jnp.int32),
            segment=jnp.ones_like(tokens) if decoder_segment_ids is None else jnp.int32(decoder_segment_ids),
        )
        x = self.embedding[...][tokens].astype(self.dtype)
        if self.spec.padding_token is not None:
            x = jnp.where((tokens == self.spec.padding_token)[..., None], jax.lax.stop_gradient(x), x)
        x = constrain(x * jnp.asarray(self.spec.embedding_scale, x.dtype), *RESIDUAL_AXES)
        for group in self.groups:
            x = group(x, places, self.remat_policy)
        return self.final_norm(x)

    @property
    def output_table(self) -> Float[Array, "vocab embed"]:
        return (self.embedding if self.lm_head is None else self.lm_head)[...]

    def parameters(self) -> Iterator[tuple[str, range | None, nnx.Variable]]:
        """Each variable's path (within its layer, if it has one), the layers that it stacks, and the variable."""
        for path, variable in nnx.to_flat_state(nnx.state(self)):
            names = [str(name) for name in path]
            if names[0] == "groups":
                yield ".".join(names[4:]), self.groups[int(names[1])].spec.layer_numbers(int(names[3])), variable
            else:
                yield ".".join(names), None, variable


def rotation_for(layer: LayerSpec, places: Places) -> rope.Rotation:
    return rope.rotation(layer.attention.rope, layer.attention.head_dim, places.position)


def _cast_matrices(layer: Layer, dtype: Any) -> Layer:
    """Norm scales keep their precision. Casting here, inside the scan, holds only one layer's copy at a time."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, layer)
