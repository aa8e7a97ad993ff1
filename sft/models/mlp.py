"""The gated MLP."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from sft.models.basic import Linear
from sft.models.spec import MlpSpec
from sft.sharding import constrain

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Mlp(nnx.Module):
    def __init__(self, hidden_size: int, spec: MlpSpec) -> None:
        self.spec = spec
        self.gate_proj = Linear(hidden_size, spec.width, ("embed", "mlp"), spec.bias)
        self.up_proj = Linear(hidden_size, spec.width, ("embed", "mlp"), spec.bias)
        self.down_proj = Linear(spec.width, hidden_size, ("mlp", "embed"), spec.bias)

    def __call__(self, x: Float[Array, "batch length embed"]) -> Float[Array, "batch length embed"]:
        inner = ACTIVATIONS[self.spec.activation](self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(inner, "activation_batch", "activation_length", "activation_mlp"))
