"""The loss's softmax on one CPU. XLA's would pass over the logits four times, and hold them twice."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sft.models.kernels import native


def softmax_in_place(
    logits: Float[Array, "*tokens vocab"],
    targets: Int[Array, "*tokens"],
    weights: Float[Array, "*tokens"],
    cap: float | None,
    with_gradient: bool,
) -> tuple[Float[Array, "*tokens"], Float[Array, "*tokens"], Float[Array, "*tokens vocab"]]:
    """The targets' log-probabilities, their logits' leads over all others, and the gradient of the weighted loss.

    All are 0 where the weight is. `logits` are from before the soft cap. Without `with_gradient`, ignore the last.
    """
    native.load("softmax", "sft_softmax")
    rows = logits.reshape(targets.size, -1)  # As the matmul wrote them. XLA would copy any other shape.
    shapes = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (rows, targets, targets)]
    call = jax.ffi.ffi_call("sft_softmax", shapes, vmap_method="sequential", input_output_aliases={0: 0})
    settings = {"soft_cap": np.float32(cap or 0), "most_lanes": np.int32(native.MOST_LANES)}
    d_logits, log_probs, leads = call(rows, jnp.int32(targets), weights, with_gradient=with_gradient, **settings)
    return log_probs, leads, d_logits.reshape(logits.shape)
