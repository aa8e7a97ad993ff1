"""One decoder layer, and a scanned group of them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from sft.models import quantized
from sft.models.basic import SAVED_NAME, Buffer, Linear, RMSNorm, parameter
from sft.models.kernels import blas
from sft.models.kernels.attention import PORTABLE, Kernel
from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.matmul import Hints, is_one_cpu
from sft.models.mixers.attention import SharedKV
from sft.models.mixers.mixer import CachedState
from sft.models.mlp import Mlp, gated
from sft.models.moe import ExpertLoad, MixtureOfExperts
from sft.models.spec import LayerGroup, LayerSpec, ModelSpec, MoeSpec
from sft.models.tiling import in_tiles, tile_count
from sft.sharding import cast_shards, constrain, logical_axes, ways
from sft.sharding.offload import HOST_MEMORY

Hidden = Float[Array, "batch length embed"]

RESIDUAL_AXES = ("activation_batch", "activation_length", "activation_embed")
INPUT_NAME = "layer_input"
REMAT_POLICIES = {
    "none": None,
    "minimal": jax.checkpoint_policies.save_only_these_names(SAVED_NAME),
    "full": jax.checkpoint_policies.nothing_saveable,
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[INPUT_NAME],
        offload_src="device",
        offload_dst=HOST_MEMORY,
    ),
}
# These recompute the MLP in any case, so recomputing it a tile at a time costs no more.
TILING_POLICIES = ("full", "offload")


class LayerInputs(NamedTuple):
    """The inputs that differ from layer to layer, besides the weights. The scan takes them stacked over layers."""

    cache_states: list[Any]
    """The mixer's state in each cache."""
    embedding: Float[Array, "batch length size"] | None
    """The layer's part of the per-layer embeddings."""
    dropout_key: Array | None
    needed: Bool[Array, "batch length"] | None = None
    """The tokens whose output is used, if not all are."""


class Layer(nnx.Module):
    def __init__(
        self, model: ModelSpec, spec: LayerSpec, use_ring_of_experts: bool = False, kernel: Kernel = PORTABLE
    ) -> None:
        size, mlp = model.hidden_size, spec.mlp
        self.spec, self.per_layer = spec, model.per_layer
        self.attention_norm = RMSNorm(size, model.norm) if spec.mixer_input_norm else None
        self.self_attn = spec.mixer.build(size, kernel)  # Checkpoints know every kind of mixer by this name.
        self.attention_output_norm = RMSNorm(size, model.norm) if spec.output_norms else None
        self.mlp_norm = RMSNorm(size, model.norm) if spec.mlp_input_norm else None
        is_moe = isinstance(mlp, MoeSpec)
        self.mlp = MixtureOfExperts(size, mlp, use_ring_of_experts, kernel) if is_moe else Mlp(size, mlp)
        self.mlp_output_norm = RMSNorm(size, model.norm) if spec.output_norms else None
        if model.per_layer:
            self.per_layer_input_gate = Linear(size, model.per_layer.width, ("embed", None))
            self.per_layer_projection = Linear(model.per_layer.width, size, (None, "embed"))
            self.per_layer_output_norm = RMSNorm(size, model.norm)
        self.output_scale = parameter((1,), (None,), 1.0, kind=Buffer) if spec.stored_scale else None

    def mix(self, x: Hidden, context: Any, cached: Any) -> tuple[Hidden, Any]:
        """The layer's first half. Also returns the mixer's cache update."""
        y, cache_update = self.self_attn(_normalized(x, self.attention_norm), context, cached)
        return self._add(x, y, self.attention_output_norm), cache_update

    def feed_forward(self, x: Hidden, examples_per_token: Array, embedding: Any) -> tuple[Hidden, ExpertLoad | None]:
        """The second half, which takes each token by itself. Also returns the experts' load."""
        if isinstance(self.mlp, MixtureOfExperts):
            y, load = self.mlp(_normalized(x, self.mlp_norm), examples_per_token)
        else:
            y, load = self.mlp(_normalized(x, self.mlp_norm)), None
        x = self._add(x, y, self.mlp_output_norm)
        if self.per_layer:
            y = self.per_layer_projection(gated(self.per_layer.activation, self.per_layer_input_gate(x), embedding))
            x = self._add(x, y, self.per_layer_output_norm)
        if self.output_scale is not None:
            x = x * self.output_scale[...].astype(x.dtype)
        return x, load

    def _add(self, x: Array, y: Array, norm: RMSNorm | None) -> Array:
        y = _normalized(constrain(y, *RESIDUAL_AXES), norm)
        return constrain(x + y * self.spec.residual_scale, *RESIDUAL_AXES)


def _normalized(x: Array, norm: RMSNorm | None) -> Array:
    return x if norm is None else norm(x)


def stack(module: nnx.Module, count: int) -> None:
    """Gives each variable of a module that is still only shapes a leading axis of layers, for a scan."""
    for _, variable in nnx.to_flat_state(nnx.state(module)):
        variable.set_metadata(out_sharding=("layers", *logical_axes(variable)))
        variable.set_raw_value(jax.ShapeDtypeStruct((count, *variable.shape), variable.dtype))


class ScannedGroup(nnx.Module):
    """Layers that run in one scan: a `Layer` for each entry of the pattern, its parameters stacked over the repeats."""

    def __init__(self, spec: LayerGroup, layers: list[Layer]) -> None:
        self.spec = spec
        self.layers = nnx.List(layers)
        stack(self.layers, spec.repeats)

    def __call__(
        self,
        x: Hidden,
        token_positions: TokenPositions,
        contexts: list[Any],
        inputs: list[LayerInputs],
        cache_positions: list[TokenPositions],
        shared_kv: dict[str, SharedKV],
        remat_policy: str,
    ) -> Any:
        """Returns the output, and for each entry of the pattern its layers' stacked cache updates and expert loads.

        `cache_positions` has the token positions of each cache. A layer that shares its keys and values with later
        layers adds them to `shared_kv`.
        """

        tokens = x.shape[0] * x.shape[1] / ways(RESIDUAL_AXES[:2])
        tiles = tile_count(tokens) if remat_policy in TILING_POLICIES and not cache_positions else 1

        # Defined anew in each call: a reused function would keep the axis rules that it was first traced under.
        def run_layer(
            x: Array, layer: Layer, context: Any, layer_inputs: LayerInputs, stacks: Any, repeat: Array
        ) -> Any:
            (matrices, cache_states), source = stacks, layer.spec.mixer.reuses_kv_from
            in_stacks = [(states, repeat) for states in cache_states]
            own = list(map(CachedState, layer_inputs.cache_states, cache_positions, in_stacks))
            cached = shared_kv[source] if source else own
            cast = cast_matrices(layer, x.dtype, layer_inputs.dropout_key)
            if is_one_cpu():
                stored = {path: blas.Stored(stack, repeat) for path, stack in matrices.items()}
                _add_hints(cast, stored, token_positions.segment != 0, layer_inputs.needed)
            x, cache_update = cast.mix(checkpoint_name(x, INPUT_NAME), context, cached)
            by_token = x, token_positions.examples_per_token(), layer_inputs.embedding
            if tiles == 1:
                x, load = cast.feed_forward(*by_token)
            else:
                x, load = in_tiles(functools.partial(_run_tile, layer, layer_inputs.dropout_key), by_token, tiles)
            return x, cache_update, load

        if policy := REMAT_POLICIES[remat_policy]:
            run_layer = jax.checkpoint(run_layer, policy=policy, prevent_cse=self.spec.repeats == 1)

        # What a CPU's kernels read in place: the matrices and the caches of all repeats.
        whole = [(stacked_kernels(layer), own.cache_states) for layer, own in zip(self.layers, inputs, strict=True)]

        def run_pattern(x: Array, sliced: Any) -> Any:
            (repeat, layers), outputs = sliced, []
            for (layer, layer_inputs), context, stacks in zip(layers, contexts, whole, strict=True):
                x, cache_update, load = run_layer(x, layer, context, layer_inputs, stacks, repeat)
                outputs.append((cache_update, load))
            return x, outputs

        stacked = jnp.arange(self.spec.repeats), list(zip(self.layers, inputs, strict=True))
        x, outputs = jax.lax.scan(run_pattern, x, stacked)
        for layer, layer_inputs, (cache_update, _) in zip(self.spec.pattern, inputs, outputs, strict=True):
            if layer.mixer.shares_kv_as:
                # A layer that shares its KV has a unique spec, so it is alone in its group: drop the layers axis.
                cache_states, new_kv = jax.tree.map(lambda x: x[0], (layer_inputs.cache_states, cache_update))
                cached = list(map(CachedState, cache_states, cache_positions))
                shared_kv[layer.mixer.shares_kv_as] = SharedKV(cached, new_kv)
        return x, outputs


def linears(layer: nnx.Module) -> dict[tuple[Any, ...], Linear]:
    return {path: module for path, module in nnx.iter_modules(layer) if isinstance(module, Linear)}


def stacked_kernels(layer: nnx.Module) -> dict[tuple[Any, ...], Array]:
    """Those that BLAS can read in place, by their modules' paths."""
    kernels = {path: linear.kernel for path, linear in linears(layer).items() if is_one_cpu()}
    plain = {path: kernel[...] for path, kernel in kernels.items() if not quantized.is_quantized(kernel)}
    return {path: jax.lax.stop_gradient(kernel) for path, kernel in plain.items() if blas.can_read(kernel)}


def _add_hints(layer: Layer, stored: dict[Any, blas.Stored], is_real: Array, needed: Array | None) -> None:
    """Keys and values are made for all real tokens, since others attend to them. The rest only for needed ones.

    A router's load counts every token, so ahead of experts the mixer takes them all.
    """
    of_own_token = layer.spec.mixer.own_token_projections if isinstance(layer.mlp, Mlp) else ()
    for path, linear in linears(layer).items():
        is_spared = needed is not None and (path[0] == "mlp" or path[-1] in of_own_token)
        linear.hints = Hints(stored.get(path), needed if is_spared else is_real)


def _run_tile(layer: Layer, dropout_key: Array | None, number: Array, x: Hidden, *others: Any) -> Any:
    """Each tile casts the matrices anew, so that their gradients are summed over the tiles in float32."""
    key = None if dropout_key is None else jax.random.fold_in(dropout_key, number)
    return cast_matrices(layer, x.dtype, key).feed_forward(x, *others)


def cast_matrices(layer: Any, dtype: Any, dropout_key: Array | None) -> Any:
    """Dequantizes and casts a layer's matrices. Inside the scan, only one layer's copy exists at a time."""
    layer = nnx.clone(layer)
    for number, (_, module) in enumerate(nnx.iter_modules(layer)):
        if isinstance(module, Linear) and module.lora_dropout and dropout_key is not None:
            module.dropout_key = jax.random.fold_in(dropout_key, number)
        for name, variable in vars(module).items():
            if not isinstance(variable, nnx.Variable) or variable.ndim < 2 or name.endswith("_scale"):
                continue
            if quantized.is_quantized(variable):
                variable.set_raw_value(quantized.expand(variable, getattr(module, f"{name}_scale")).astype(dtype))
            else:
                variable.set_raw_value(cast_shards(variable[...], dtype, logical_axes(variable)[-variable.ndim :]))
    return layer
