"""The loss's softmax on one CPU. XLA's would pass over the logits four times, and hold them twice."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sft.models.kernels import native


class Softmax(NamedTuple):
    log_probs: Float[Array, "*tokens"]
    """Of the targets."""
    greedy: Int[Array, "*tokens"]
    """The token with the greatest logit."""
    leads: Float[Array, "*tokens"]
    """How far that logit is above the next."""
    d_logits: Float[Array, "*tokens vocab"]
    """The gradient of the weighted loss, with respect to the logits before any soft cap."""
    kl: Float[Array, "*tokens"] | None = None
    """With a teacher."""


def softmax_in_place(
    logits: Float[Array, "*tokens vocab"],
    targets: Int[Array, "*tokens"],
    weights: Float[Array, "*tokens"],
    cap: float | None,
    with_gradient: bool,
) -> Softmax:
    """Gives either `d_logits`, or `greedy` and `leads`. Ignore the others. All are 0 where the weight is."""
    native.load("softmax", "sft_softmax")
    rows = logits.reshape(targets.size, -1)  # As the matmul wrote them. XLA would copy any other shape.
    by_token = [jax.ShapeDtypeStruct(targets.shape, dtype) for dtype in (jnp.float32, jnp.int32, jnp.float32)]
    shapes = [jax.ShapeDtypeStruct(rows.shape, jnp.float32), *by_token]
    call = jax.ffi.ffi_call("sft_softmax", shapes, vmap_method="sequential", input_output_aliases={0: 0})
    settings = {"soft_cap": np.float32(cap or 0), "most_lanes": np.int32(native.MOST_LANES)}
    d_rows, log_probs, greedy, leads = call(rows, jnp.int32(targets), weights, with_gradient=with_gradient, **settings)
    return Softmax(log_probs, greedy, leads, d_rows.reshape(logits.shape))
