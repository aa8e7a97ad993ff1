"""Our decoder, with the call signature of Tunix's models."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Shaped

from sft.models.decoder import Decoder, Forward, Ids
from sft.models.tower import ImageInputs


class TunixMaxTextAdapter(nnx.Module):
    def __init__(self, base_model: Decoder, teacher: Decoder | None = None) -> None:
        self.base, self.teacher = base_model, teacher

    @property
    def trainable(self) -> nnx.filterlib.Filter:
        """The NNX filter of the variables that train. None of the teacher's do."""
        return nnx.All(nnx.PathContains("base"), self.base.trainable)

    def __call__(
        self,
        input_tokens: Ids,
        positions: Ids,
        cache: None = None,
        attention_mask: Shaped[Array, "batch ..."] | None = None,
        decoder_segment_ids: Ids | None = None,
    ) -> tuple[Array, None]:
        """Returns logits, and no cache.

        Attention is always causal. Without `decoder_segment_ids`, padding and the borders between packed examples are
        read from `attention_mask` and from `positions` that restart.
        """
        if cache is not None:
            raise ValueError("TunixMaxTextAdapter is for training, and takes no cache.")
        if decoder_segment_ids is None:
            decoder_segment_ids = _segments(jnp.asarray(positions), attention_mask)
        return self.base.logits(self.forward(input_tokens, positions, decoder_segment_ids).hidden), None

    def forward(
        self,
        input_tokens: Ids,
        positions: Ids,
        segment_ids: Ids,
        subtree_ends: Ids | None = None,
        copies: Ids | None = None,
        needed: Array | None = None,
        images: ImageInputs | None = None,
    ) -> Forward:
        """Returns the hidden states before the output layer, for a loss that does not need all logits."""
        return self.base.forward(
            decoder_input_tokens=input_tokens,
            decoder_positions=positions,
            decoder_segment_ids=segment_ids,
            subtree_ends=subtree_ends,
            copies=copies,
            needed=needed,
            images=images,
        )


def _segments(positions: Array, attention_mask: Array | None) -> Array:
    """Segment ids from a [batch, length] mask of real tokens, or from Tunix's [batch, query, key] mask."""
    mask = jnp.ones(positions.shape, bool) if attention_mask is None else jnp.asarray(attention_mask, bool)
    starts = positions == 0
    if mask.ndim == 3:
        starts |= ~jnp.tril(mask, k=-1).any(axis=-1)
        mask = jnp.diagonal(mask, axis1=1, axis2=2)
    return jnp.where(mask, 1 + jnp.cumsum(starts & mask, axis=1), 0)
