"""The attention mask (which keys a query attends to) and the block mask (which tiles a kernel may skip)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# The score of a masked key.
MASK_VALUE = -1e30
# On a TPU, a trie's mask is a dense array of all keys by at most this many queries.
SPLASH_QUERIES = 1024
# Queries, keys, values or outputs. Keys and values may have fewer heads, and values another size.
ByHead = Float[Array, "batch _length _heads _size"]


class TokenPositions(NamedTuple):
    """Each token's index in its packed sequence, its position in its example, and its segment id (0 is padding)."""

    order: Int[Array, "batch length"]
    """Tokens that attend to each other both ways, as those of an image may, all have the index of the first."""
    position: Int[Array, "batch length"]
    segment: Int[Array, "batch length"]
    subtree_end: Int[Array, "batch length"] | None = None
    """If the sequence is a prefix trie in depth-first order: the index after this token's last descendant."""
    copies: Int[Array, "batch length"] | None = None
    """In a trie: how many examples share this token. The mask does not depend on it."""
    rope_offsets: Int[Array, "batch length 3"] | None = None
    """For M-RoPE: see `tower.ImageInputs`. The mask does not depend on it."""

    def examples_per_token(self) -> Array:
        return jnp.int32(self.segment != 0) if self.copies is None else self.copies

    def map(self, function: Callable[[Array], Array]) -> "TokenPositions":
        return jax.tree.map(function, self)


def attention_mask(q_positions: TokenPositions, kv_positions: TokenPositions, window: int | None) -> Array:
    """True where a query attends to a key: itself, or an earlier token of its example within the sliding window.

    In a trie, the earlier tokens are its ancestors. Tokens of equal order see each other, whatever the window. The two
    sets of positions broadcast against each other.
    """
    mask = (
        (q_positions.order >= kv_positions.order)
        & (q_positions.segment == kv_positions.segment)
        & (q_positions.segment != 0)
    )
    if kv_positions.subtree_end is not None:
        mask &= q_positions.order < kv_positions.subtree_end
    if window is None:
        return mask
    return mask & ((q_positions.position - kv_positions.position < window) | (q_positions.order == kv_positions.order))


def block_mask(
    q_positions: TokenPositions, kv_positions: TokenPositions, batch: int, window: int | None
) -> Bool[Array, "batch query_tiles key_tiles"]:
    """False only for pairs of tiles that `attention_mask` masks entirely. The positions are [batch * tiles, tile]."""

    def min_and_max(positions: TokenPositions, new_axis: int) -> tuple[TokenPositions, TokenPositions]:
        positions = positions.map(lambda x: x.reshape(batch, -1, x.shape[-1]))
        real = positions.segment != 0
        lowest = positions.map(lambda x: jnp.expand_dims(x.min(axis=2, where=real, initial=2**30), new_axis))
        return lowest, positions.map(lambda x: jnp.expand_dims(x.max(axis=2, where=real, initial=-1), new_axis))

    (q_min, q_max), (k_min, k_max) = min_and_max(q_positions, 2), min_and_max(kv_positions, 1)
    needed = (k_min.order <= q_max.order) & (k_min.segment <= q_max.segment) & (k_max.segment >= q_min.segment)
    if k_max.subtree_end is not None:
        needed &= q_min.order < k_max.subtree_end
    return (
        needed
        if window is None
        else needed & ((q_min.position - k_max.position < window) | (q_min.order <= k_max.order))
    )


def true_indices(flags: Array) -> tuple[Array, Array]:
    """Along the last axis: all indices, with those of true flags first, and the number of true flags."""
    return jnp.argsort(~flags, stable=True).astype(jnp.int32), flags.sum(axis=-1, dtype=jnp.int32)
