"""The vision tower: a transformer over an image's patches, and a projector from those to the decoder's embeddings.

It takes a packed row as the decoder does. Each token brings the pixels of its square of patches, and the patches of a
tile attend to each other through the same kernels and the same mask rule.
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sft.models import rope
from sft.models.basic import Linear, normalize, parameter
from sft.models.kernels import blas, native
from sft.models.kernels.attention import Kernel
from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.matmul import Hints, matmul
from sft.models.layer import RESIDUAL_AXES, cast_matrices, linears, stack, stacked_kernels
from sft.models.mixers.attention import attend, split_heads
from sft.models.mlp import ACTIVATIONS
from sft.models.spec import AttentionSpec, RopeSpec
from sft.sharding import constrain

Grid = Int[Array, "batch _length 4"]
"""For each token or patch: its row and column in its tile, and the tile's rows and columns. All are 0 for text."""


class ImageInputs(NamedTuple):
    """What the decoder takes beside the tokens if some of them stand for images."""

    rope_offsets: Int[Array, "batch length 3"]
    """For M-RoPE: what is added to a token's position, to give its position in time, in height and in width."""
    grid: Grid | None = None
    """None if no token is an image's, though earlier ones were."""
    features: Float[Array, "batch length embed"] | None = None
    """From a frozen tower. They replace the embeddings of an image's tokens."""
    pixels: Float[Array, "batch length values"] | None = None
    """In place of `features`, for a decoder that has its tower."""


def index_in_tile(grid: Grid) -> Int[Array, "batch length"]:
    return grid[..., 0] * grid[..., 3] + grid[..., 1]


@dataclass(frozen=True, kw_only=True)
class TowerSpec(abc.ABC):
    """Each family's file has a subclass, with what differs: the positions, the projector and the tensors' names."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    activation: str
    eps: float
    patch: int
    """Pixels along a patch."""
    merge: int
    """Patches along a token."""
    table_side: int
    """The table of position embeddings is a square of this many patches a side."""
    output_size: int
    frames: tuple[int, ...] = ()
    """The length of the patch kernel's axis for time, if it has one. An image is that many equal frames."""
    fused_qkv: bool = False
    takes_any_size: bool = False
    """Otherwise every tile is as large as the table."""

    @abc.abstractmethod
    def weights(self) -> Mapping[str, str]:
        """Each parameter's name as transformers holds it in memory, by its path in the tower. `{}` is a layer."""

    @abc.abstractmethod
    def projector(self) -> nnx.Module:
        """Maps [batch, length, a token's patches, width] to [batch, length, output_size]."""

    def position_embeddings(self, table: Array, patches: Grid) -> Array:
        return table[patches[..., 0] * self.table_side + patches[..., 1]]

    def rotation(self, patches: Grid) -> rope.Rotation | None:
        return None

    @property
    def pixels_per_token(self) -> int:
        return 3 * (self.patch * self.merge) ** 2


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.eps = eps
        self.scale, self.bias = parameter((size,), ("norm",), 1.0), parameter((size,), ("norm",), 0.0)

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        return (normalize(centred, self.eps) * self.scale[...] + self.bias[...]).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, spec: TowerSpec, kernel: Kernel) -> None:
        self.spec, self.kernel, width = spec, kernel, spec.width
        self.attention_norm, self.mlp_norm = LayerNorm(width, spec.eps), LayerNorm(width, spec.eps)
        if spec.fused_qkv:
            self.qkv_proj = Linear(width, 3 * width, ("embed", "heads"), bias=True)
        else:
            self.q_proj, self.k_proj, self.v_proj = (Linear(width, width, ("embed", "heads"), True) for _ in range(3))
        self.o_proj = Linear(width, width, ("heads", "embed"), bias=True)
        self.up_proj = Linear(width, spec.mlp_width, ("embed", "mlp"), bias=True)
        self.down_proj = Linear(spec.mlp_width, width, ("mlp", "embed"), bias=True)

    def __call__(self, x: Array, positions: TokenPositions, rotation: rope.Rotation | None) -> Array:
        spec, y = self.spec, self.attention_norm(x)
        size = spec.width // spec.heads
        qkv = jnp.split(self.qkv_proj(y), 3, -1) if spec.fused_qkv else (self.q_proj(y), self.k_proj(y), self.v_proj(y))
        q, k, v = (split_heads(part, size) for part in qkv)
        if rotation:
            q, k = rope.rotate(q, rotation), rope.rotate(k, rotation)
        attention = AttentionSpec(spec.heads, spec.heads, size, size**-0.5, RopeSpec(0))
        x = constrain(x + self.o_proj(attend(q, k, v, positions, [], attention, self.kernel)), *RESIDUAL_AXES)
        inner = ACTIVATIONS[spec.activation](self.up_proj(self.mlp_norm(x)))
        return constrain(x + self.down_proj(constrain(inner, *RESIDUAL_AXES[:2], "activation_mlp")), *RESIDUAL_AXES)


class Tower(nnx.Module):
    def __init__(self, spec: TowerSpec, platform: str, adapt: Callable[[Linear], None] | None = None) -> None:
        """`adapt` may give each projection an adapter."""
        self.spec = spec
        shape = (spec.width, 3, *spec.frames, spec.patch, spec.patch)
        self.convolution = parameter(shape, ("embed", *[None] * (len(shape) - 1)))
        self.convolution_bias = parameter((spec.width,), ("norm",), 0.0)
        self.position_table = parameter((spec.table_side**2, spec.width), (None, "embed"))
        # An accelerator's fused kernels are verified only for the decoder's heads.
        self.blocks = Block(spec, Kernel(platform, is_fused=platform == "cpu" and native.is_built("attention")))
        self.final_norm = LayerNorm(spec.width, spec.eps)
        self.projector = spec.projector()
        for _, module in list(nnx.iter_modules(self)):
            if adapt and isinstance(module, Linear):
                adapt(module)
        stack(self.blocks, spec.layers)

    def __call__(
        self, pixels: Float[Array, "batch length values"], grid: Grid, dropout_key: Array | None = None
    ) -> Float[Array, "batch length embed"]:
        """Each token's features. Those of text mean nothing."""
        spec, (batch, length, _), count = self.spec, pixels.shape, self.spec.merge**2
        # A tile's patches have one place in the order, so each attends to all the others.
        start = jnp.repeat(jnp.arange(length) - index_in_tile(grid), count, axis=1)
        segment = jnp.where(jnp.repeat(grid[..., 2], count, axis=1) > 0, start + 1, 0)
        positions = TokenPositions(start, jnp.zeros_like(start), segment)
        patches = self._patch_grid(grid)
        x = self._embed(pixels.reshape(batch, length * count, -1), patches)
        rotation, kernels = spec.rotation(patches), stacked_kernels(self.blocks)

        def run_block(x: Array, stacked: Any) -> tuple[Array, None]:
            number, block, key = stacked
            block = cast_matrices(block, x.dtype, key)
            for path, linear in linears(block).items():
                linear.hints = Hints(blas.Stored(kernels[path], number) if path in kernels else None, segment != 0)
            return block(x, positions, rotation), None

        keys = None if dropout_key is None else jax.random.split(dropout_key, spec.layers)
        # A token has many patches, so their activations are always recomputed.
        stacked = jnp.arange(spec.layers), self.blocks, keys
        x, _ = jax.lax.scan(jax.checkpoint(run_block, prevent_cse=False), x, stacked)
        project = cast_matrices(self.projector, x.dtype, dropout_key)
        return constrain(project(self.final_norm(x).reshape(batch, length, count, -1)), *RESIDUAL_AXES)

    def _patch_grid(self, grid: Grid) -> Grid:
        merge = self.spec.merge
        rows, columns = jnp.divmod(jnp.arange(merge**2), merge)
        within = jnp.stack([rows, columns, 0 * rows, 0 * rows], axis=-1)
        return (grid[:, :, None] * merge + within).reshape(len(grid), -1, 4)

    def _embed(self, pixels: Array, patches: Grid) -> Array:
        kernel = self.convolution[...].astype(jnp.float32)
        kernel = (kernel.sum(axis=2) if self.spec.frames else kernel).reshape(len(kernel), -1)
        x = matmul(pixels, kernel.astype(pixels.dtype), transposed=True) + self.convolution_bias[...]
        x += self.spec.position_embeddings(self.position_table[...].astype(jnp.float32), patches)
        return constrain(x.astype(pixels.dtype), *RESIDUAL_AXES)


def with_biases(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    """The tensors of modules that have a weight and a bias, for `TowerSpec.weights`. `names` has each module's."""
    found = {}
    for ours, theirs in names.items():
        found[f"{ours}.scale" if ours.endswith("norm") else f"{ours}.kernel"] = f"{prefix}{theirs}.weight"
        found[f"{ours}.bias"] = f"{prefix}{theirs}.bias"
    return found
