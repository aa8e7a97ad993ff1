"""The decoder: an embedding, scanned groups of layers, and an output layer."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sft.models.basic import Linear, RMSNorm, parameter, soft_cap
from sft.models.cache import Cache
from sft.models.kernels import blas
from sft.models.kernels.attention import PORTABLE, Kernel
from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.matmul import Hints, is_one_cpu, matmul
from sft.models.layer import RESIDUAL_AXES, Hidden, Layer, LayerInputs, ScannedGroup
from sft.models.moe import ExpertLoad
from sft.models.spec import ModelSpec
from sft.models.tower import ImageInputs, Tower, index_in_tile
from sft.sharding import constrain

Ids = Int[Array, "batch length"]

# The paths of variables that the base model lacks: adapters, quantization scales and trained embedding rows.
ADDED_VARIABLE = re.compile(r"(_lora_\w+|\.(kernel|gate|up|down)_scale|_rows)$")


class TokenRows(nnx.Param):
    """A trained change to a few rows of a frozen embedding or output table."""


class Forward(NamedTuple):
    hidden: Hidden
    cache: Cache | None
    expert_loads: list[ExpertLoad]
    """One for each stack of layers with experts."""


class Decoder(nnx.Module):
    """Starts with shapes in place of weights; `weights.attach_weights` and `place_weights` fill them.

    `adapt` may change each layer before it is stacked, as LoRA does, and `adapt_tower` each projection of the vision
    tower. `trainable` is the NNX filter of the variables that train.
    The optimizer, checkpoints, the FLOP count, the memory estimate and exports all follow from it.
    `token_rows` are the ids of the tokens whose embedding rows train although their tables are frozen.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        dtype: str = "float32",
        cpu_matmul_dtype: str = "float32",
        remat_policy: str = "minimal",
        use_ring_of_experts: bool = False,
        kernel: Kernel = PORTABLE,
        adapt: Callable[[Layer], Layer] = lambda layer: layer,
        trainable: nnx.filterlib.Filter = nnx.Param,
        token_rows: tuple[int, ...] = (),
        adapt_tower: Callable[[Linear], None] | None = None,
    ) -> None:
        self.spec, self.dtype, self.remat_policy, self.trainable = spec, dtype, remat_policy, trainable
        self.kernel, self.token_rows, self.cpu_matmul_dtype = kernel, token_rows, cpu_matmul_dtype
        self.dropout_key: Array | None = nnx.data(None)  # Only on the copy that a train step runs.
        table = (spec.vocab_size, spec.hidden_size), ("vocab", "embed")
        self.embedding = parameter(*table)
        self.groups = nnx.List(
            [
                ScannedGroup(group, [adapt(Layer(spec, layer, use_ring_of_experts, kernel)) for layer in group.pattern])
                for group in spec.groups
            ]
        )
        self.final_norm = RMSNorm(spec.hidden_size, spec.norm)
        self.lm_head = None if spec.tied_embeddings else parameter(*table)
        if spec.per_layer:
            width = len(spec.layers) * spec.per_layer.width
            self.per_layer_embedding = parameter((spec.vocab_size, width), ("vocab", "embed"))
            self.per_layer_kernel = parameter((width, spec.hidden_size), ("mlp", "embed"))
            self.per_layer_norm = RMSNorm(spec.per_layer.width, spec.norm)
        rows = (len(token_rows), spec.hidden_size), (None, None), 0.0
        self.embedding_rows = parameter(*rows, kind=TokenRows) if token_rows else None
        self.lm_head_rows = parameter(*rows, kind=TokenRows) if token_rows and not spec.tied_embeddings else None
        self.tower = Tower(spec.tower, kernel.platform, adapt_tower) if spec.tower else None

    def __call__(
        self, decoder_input_tokens: Ids, decoder_positions: Ids, decoder_segment_ids: Ids | None = None
    ) -> Float[Array, "batch length vocab"]:
        """Logits for every token. Training gives `forward` to the chunked loss instead, which never holds them all."""
        return self.logits(self.forward(decoder_input_tokens, decoder_positions, decoder_segment_ids).hidden)

    def forward(
        self,
        decoder_input_tokens: Ids,
        decoder_positions: Ids,
        decoder_segment_ids: Ids | None = None,
        subtree_ends: Ids | None = None,
        caches: Sequence[Cache] = (),
        lengths: Int[Array, " batch"] | None = None,
        copies: Ids | None = None,
        needed: Bool[Array, "batch length"] | None = None,
        images: ImageInputs | None = None,
    ) -> Forward:
        """The final hidden states, the updated cache and the experts' loads.

        With `subtree_ends` and `copies`, each sequence is a prefix trie: see `TokenPositions`. With `needed`, the
        hidden states of the other tokens may be wrong, which spares a CPU most of the last layer.

        In generation, the tokens continue those in `caches`, and are written to the last cache. `lengths` then has
        each sequence's total length, since the tokens may be only one chunk of a prompt.
        """
        tokens, positions = jnp.asarray(decoder_input_tokens), jnp.asarray(decoder_positions, jnp.int32)
        token_positions = TokenPositions(
            order=positions if caches else jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1),
            position=positions,
            segment=jnp.ones_like(tokens) if decoder_segment_ids is None else jnp.int32(decoder_segment_ids),
            subtree_end=subtree_ends,
            copies=copies,
        )
        x, per_layer = self.embed(tokens)
        if images is not None:
            x, token_positions = self._with_images(x, token_positions, images, is_cached=bool(caches))
        cache_positions = [cache.token_positions for cache in caches]
        dropout_keys = None if self.dropout_key is None else jax.random.split(self.dropout_key, len(self.spec.layers))
        needed_by_layer = None
        if needed is not None and is_one_cpu():
            needed_by_layer = jnp.stack([token_positions.segment != 0] * (len(self.spec.layers) - 1) + [needed])

        def of_layers(by_layer: Array | None, numbers: range) -> Array | None:
            return None if by_layer is None else by_layer[np.array(numbers)]

        cache_updates, loads, shared_kv = [], [], {}
        for number, group in enumerate(self.groups):
            contexts = [layer.mixer.context(token_positions, lengths) for layer in group.spec.pattern]
            inputs = []
            for index in range(len(group.spec.pattern)):
                layers = group.spec.layer_numbers(index)
                cache_states = [cache.groups[number][index] for cache in caches]
                by_layer = [of_layers(x, layers) for x in (per_layer, dropout_keys, needed_by_layer)]
                inputs.append(LayerInputs(cache_states, *by_layer))
            x, outputs = group(x, token_positions, contexts, inputs, cache_positions, shared_kv, self.remat_policy)
            cache_updates.append([update for update, _ in outputs])
            loads += [load for _, load in outputs if load is not None]
        hidden = self.final_norm(x)
        new_cache = caches[-1].updated(self.spec, cache_updates, token_positions) if caches else None
        return Forward(hidden, new_cache, loads)

    def _with_images(
        self, x: Hidden, positions: TokenPositions, images: ImageInputs, is_cached: bool
    ) -> tuple[Hidden, TokenPositions]:
        """Features in place of the embeddings of images' tokens, and those tokens' positions."""
        positions = positions._replace(rope_offsets=images.rope_offsets)
        if (grid := images.grid) is None:
            return x, positions
        features = images.features
        if features is None:
            assert self.tower is not None and images.pixels is not None
            key = None if self.dropout_key is None else jax.random.fold_in(self.dropout_key, len(self.spec.layers))
            features = self.tower(images.pixels, grid, key)
        x = constrain(jnp.where(grid[..., 2:3] > 0, features.astype(x.dtype), x), *RESIDUAL_AXES)
        if not self.spec.two_way_images:
            return x, positions
        if positions.subtree_end is None and not is_cached:
            # As a trie that never forks, since splash gives any other row a mask that is causal.
            positions = positions._replace(subtree_end=jnp.full_like(positions.order, x.shape[1]))
        return x, positions._replace(order=positions.order - index_in_tile(grid))

    def embed(self, tokens: Array) -> tuple[Hidden, Float[Array, "layers batch length size"] | None]:
        """The first layer's input, and the per-layer embeddings if the model has them."""
        x = self._look_up(self.embedding[...], tokens)
        if self.embedding_rows is not None:
            rows = self.embedding_rows[...].astype(x.dtype)
            x += self._freeze_padding((tokens[..., None] == jnp.array(self.token_rows)) @ rows, tokens)
        x = constrain(x * jnp.asarray(self.spec.embedding_scale, x.dtype), *RESIDUAL_AXES)
        return x, self._per_layer_inputs(x, tokens)

    def _look_up(self, table: Array, tokens: Array) -> Array:
        # The rows come out split as the table is. Unless that is said, XLA reshards them through a full copy on each
        # device when the batch is split over more axes than the table, as it is across hosts.
        rows = constrain(jnp.moveaxis(table[tokens].astype(self.dtype), -1, 0), "embed", *RESIDUAL_AXES[:2])
        return self._freeze_padding(jnp.moveaxis(rows, 0, -1), tokens)

    def _freeze_padding(self, x: Array, tokens: Array) -> Array:
        """Stops the gradient of the padding token's embedding, as `padding_idx` does in PyTorch."""
        if self.spec.padding_token is None:
            return x
        return jnp.where((tokens == self.spec.padding_token)[..., None], jax.lax.stop_gradient(x), x)

    def _per_layer_inputs(self, x: Hidden, tokens: Array) -> Float[Array, "layers batch length size"] | None:
        """For each layer, a mix of the token's row in a second table and a projection of its embedding."""
        if not self.spec.per_layer:
            return None
        shape = (*tokens.shape, -1, self.spec.per_layer.width)
        looked_up = self._look_up(self.per_layer_embedding[...], tokens).reshape(shape) * shape[-1] ** 0.5
        projected = matmul(x, self.per_layer_kernel[...].astype(x.dtype), transposed=True) * x.shape[-1] ** -0.5
        mixed = (self.per_layer_norm(projected.reshape(shape)) + looked_up) * 0.5**0.5
        return constrain(jnp.moveaxis(mixed, 2, 0), None, *RESIDUAL_AXES[:2], None)

    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        """Not through `output_factors`, whose wider table would be built again for each generated token."""
        hidden, (table, rows) = hidden * self.spec.logit_scale, self._output_tables()
        hints = Hints(blas.Stored(table[None])) if blas.can_read(table) else None
        table = table.astype(hidden.dtype)
        if hidden.dtype == jnp.float32:
            logits = matmul(hidden, table, transposed=True, hints=hints)
        else:
            logits = jnp.einsum("ble,ve->blv", hidden, table, preferred_element_type=jnp.float32)
        if rows is not None:
            is_row = jnp.array(self.token_rows)[:, None] == jnp.arange(len(table))
            logits += hidden @ rows.T.astype(hidden.dtype) @ is_row
        logits = constrain(logits, "activation_batch", "activation_length", "activation_vocab")
        return soft_cap(logits, self.spec.logit_soft_cap)

    @property
    def trains_output_table(self) -> bool:
        name = "embedding" if self.lm_head is None else "lm_head"
        return any(path == name for path, _, _ in self.parameters(self.trainable))

    def output_factors(self, hidden: Hidden) -> tuple[Array, Float[Array, "vocab _embed"]]:
        """The hidden states and the output table whose product is the logits, before any soft cap."""
        hidden, (table, rows) = hidden * self.spec.logit_scale, self._output_tables()
        if rows is None:
            return hidden, table
        # Append each trained row's change of logit to the hidden state, and a one-hot column to the table that adds it
        # to that token's logit. The table then needs no gradient.
        columns = jnp.arange(len(table))[:, None] == jnp.array(self.token_rows)
        features = hidden @ rows.T.astype(hidden.dtype)
        hidden = jnp.concatenate([hidden, features], axis=-1)
        if table.dtype == jnp.bfloat16 and is_one_cpu() and not self.trains_output_table:
            # As bits, which XLA does not convert to float32 and back.
            bits = [x.astype(table.dtype).view(jnp.uint16) for x in (table, columns)]
            return hidden, jnp.concatenate(bits, axis=-1).view(table.dtype)
        return hidden, jnp.concatenate([table, columns], axis=-1)

    def _output_tables(self) -> tuple[Array, Array | None]:
        """The output table, and the trained changes to its `token_rows`."""
        table = self.embedding if self.lm_head is None else self.lm_head
        rows = self.embedding_rows if self.lm_head is None else self.lm_head_rows
        return table[...], None if rows is None else rows[...]

    def precision(self, trains: bool = False) -> AbstractContextManager[Any]:
        """The matmul precision to trace under. By default, accelerators multiply float32 at lower precision."""
        if trains and self.cpu_matmul_dtype == "bfloat16":
            return jax.default_matmul_precision("bfloat16")
        return jax.default_matmul_precision("highest" if self.dtype == "float32" else "default")

    def variables(self) -> dict[tuple[str, range | None], nnx.Variable]:
        """Every variable, by the path and layers that `parameters` gives it."""
        return {(path, layers): variable for path, layers, variable in self.parameters()}

    def base_parameters(self) -> Iterator[tuple[str, range | None, nnx.Variable]]:
        """The variables that hold the base model's tensors: no adapters, token rows or quantization scales."""
        return (item for item in self.parameters() if not ADDED_VARIABLE.search(item[0]))

    def parameters(self, only: nnx.filterlib.Filter = ...) -> Iterator[tuple[str, range | None, nnx.Variable]]:
        """Each variable's path (within its layer, if it has one), the layers that it stacks, and the variable."""
        for path, variable in nnx.to_flat_state(nnx.state(self, only)):
            names = [str(name) for name in path]
            if names[0] == "groups":
                yield ".".join(names[4:]), self.groups[int(names[1])].spec.layer_numbers(int(names[3])), variable
            else:
                yield ".".join(names), None, variable
