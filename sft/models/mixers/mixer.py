"""The interface of a token mixer: the part of a layer, such as attention, that moves information between tokens."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sft.models.kernels.mask import TokenPositions

# The cache slot of a padding token. It is out of range, so a write to it is dropped.
NO_SLOT = 2**30


class CachedState(NamedTuple):
    """One layer's part of a cache: its keys and values or its recurrent state, and the cached tokens' positions.

    A batch size of one is broadcast, so that all sequences can share a cached prefix.
    """

    state: Any
    token_positions: TokenPositions
    stored: tuple[Any, Any] | None = None
    """The states of all of the scan's layers, and this one's index. A CPU's kernel reads it there, without a copy."""


class Mixer(abc.ABC):
    """A frozen dataclass that describes one layer's mixer. Layers with equal specs are stacked and scanned together."""

    heads: int
    """The number of heads, which the degree of tensor parallelism must divide."""
    window: int | None = None
    """The sliding window, in tokens. None means the whole example."""
    shares_kv_as: str | None = None
    """Cross-layer KV sharing: the name under which later layers reuse this layer's keys and values."""
    reuses_kv_from: str | None = None
    """Cross-layer KV sharing: the `shares_kv_as` name of the layer to reuse. This layer then has no KV cache."""
    switch_length: int | None = None
    """The example length above which all its tokens are computed differently, as when LongRoPE switches frequencies."""
    can_rewind: bool = False
    """Whether the cache can be truncated to a prefix of its tokens. A KV cache can; a recurrent state cannot."""
    own_token_projections: ClassVar[tuple[str, ...]] = ()
    """The projections whose result for a token affects no other token's output, so that the last layer may skip it."""

    @abc.abstractmethod
    def build(self, hidden_size: int, kernel: Any) -> Any:
        """Returns the NNX module, with shapes in place of weights. `kernel` is the run's attention `Kernel`.

        The module maps `(x, context, cached)` to `(y, cache_update)`. `cached` has a `CachedState` for each cache,
        oldest first, and is empty in training. In generation, sequences are padded on the right, and `store` writes
        `cache_update` to the newest cache.
        """

    @abc.abstractmethod
    def context(self, token_positions: TokenPositions, lengths: Any) -> Any:
        """What the module derives from token positions, such as RoPE's angles. Computed once for all layers of a scan.

        In generation, `lengths` has each sequence's total length so far. In training it is None.
        """

    @abc.abstractmethod
    def empty_cache(self, batch: int, capacity: int, dtype: Any) -> Any:
        """One layer's state for generating up to `capacity` tokens."""

    def cache_axes(self, dimensions: int) -> tuple[Any, ...]:
        """The logical axes of the array in one layer's cache state that has this many dimensions."""
        return ("activation_batch", *[None] * (dimensions - 1))

    def store(self, state: Any, cache_update: Any, slots: Any) -> Any:
        """Applies the stacked layers' `cache_update` to their `state`. `slots` has each token's slot or `NO_SLOT`.

        This default suits a recurrent state: it replaces the state of each sequence that got at least one token.
        """
        has_tokens = slots[:, 0] != NO_SLOT
        return jax.tree.map(
            lambda old, new: jnp.where(has_tokens.reshape(-1, *[1] * (old.ndim - 2)), new, old), state, cache_update
        )

    @abc.abstractmethod
    def flops(self, positions: np.ndarray) -> float:
        """Forward and backward FLOPs for tokens at these positions in their examples, apart from the projections."""

    @property
    @abc.abstractmethod
    def saved_size(self) -> float:
        """How many activations per token `remat_policy=minimal` keeps for the backward pass."""

    @abc.abstractmethod
    def scratch_bytes(self, platform: str, length: int) -> float:
        """Temporary memory while the mixer runs on `length` tokens."""
