"""The vision tower of Qwen3.5. It takes an image of any shape: its position table is interpolated, and it has RoPE."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from sft.hf.processors.qwen3 import Qwen3Processor
from sft.models import rope
from sft.models.basic import Linear
from sft.models.families.common import HfConfig
from sft.models.mlp import ACTIVATIONS
from sft.models.spec import RopeSpec
from sft.models.tower import Grid, TowerSpec, with_biases

PREFIX = "model.visual."
BLOCK_MODULES = {
    "blocks.attention_norm": "norm1",
    "blocks.qkv_proj": "attn.qkv",
    "blocks.o_proj": "attn.proj",
    "blocks.mlp_norm": "norm2",
    "blocks.up_proj": "mlp.linear_fc1",
    "blocks.down_proj": "mlp.linear_fc2",
}
MERGER_MODULES = {"final_norm": "norm", "projector.up_proj": "linear_fc1", "projector.down_proj": "linear_fc2"}
ROPE = RopeSpec(theta=1e4)


@dataclass(frozen=True, kw_only=True)
class Qwen3Tower(TowerSpec):
    def weights(self) -> Mapping[str, str]:
        return {
            "convolution": f"{PREFIX}patch_embed.proj.weight",
            "convolution_bias": f"{PREFIX}patch_embed.proj.bias",
            "position_table": f"{PREFIX}pos_embed.weight",
            **with_biases(BLOCK_MODULES, PREFIX + "blocks.{}."),
            **with_biases(MERGER_MODULES, f"{PREFIX}merger."),
        }

    def projector(self) -> nnx.Module:
        return Projector(self)

    def position_embeddings(self, table: Array, patches: Grid) -> Array:
        """Bilinear, with the tile's corners on the table's."""
        side = self.table_side
        places = patches[..., :2] * (side - 1) / jnp.maximum(patches[..., 2:] - 1, 1)
        before = jnp.minimum(places.astype(jnp.int32), side - 1)
        neighbours = [(before, 1 - (places - before)), (jnp.minimum(before + 1, side - 1), places - before)]
        corners = [
            table[rows[..., 0] * side + columns[..., 1]] * row_weights[..., :1] * column_weights[..., 1:]
            for rows, row_weights in neighbours
            for columns, column_weights in neighbours
        ]
        return jnp.asarray(sum(corners))

    def rotation(self, patches: Grid) -> rope.Rotation:
        """Half of the angles follow a patch's row, and half its column."""
        frequencies = rope.frequencies(ROPE, self.width // self.heads // 2).astype(np.float32)
        angles = (patches[..., :2, None] * frequencies).reshape(*patches.shape[:2], 1, -1)
        return jnp.cos(angles), jnp.sin(angles)


class Projector(nnx.Module):
    def __init__(self, spec: TowerSpec) -> None:
        width = spec.width * spec.merge**2
        self.up_proj = Linear(width, width, ("embed", "mlp"), bias=True)
        self.down_proj = Linear(width, spec.output_size, ("mlp", "embed"), bias=True)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(ACTIVATIONS["gelu"](self.up_proj(x.reshape(*x.shape[:2], -1))))


def tower(config: Mapping[str, Any], output_size: int, where: str) -> TowerSpec:
    vision = HfConfig(Qwen3Processor(config).vision, where)
    vision.refuse_unless("in_channels", 3)
    vision.refuse_unless("deepstack_visual_indexes", [])
    vision.refuse_unless("out_hidden_size", output_size)
    return Qwen3Tower(
        layers=vision["depth"],
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        heads=vision["num_heads"],
        activation=vision.activation("hidden_act"),
        eps=1e-6,
        patch=vision["patch_size"],
        merge=vision["spatial_merge_size"],
        table_side=math.isqrt(vision["num_position_embeddings"]),
        output_size=output_size,
        frames=(vision["temporal_patch_size"],),
        fused_qkv=True,
        takes_any_size=True,
    )
