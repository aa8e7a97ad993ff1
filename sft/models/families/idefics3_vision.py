"""The vision tower of SmolVLM and Idefics3: SigLIP, and one projection of each token's patches side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from sft.hf.processors.idefics3 import Idefics3Processor
from sft.models.basic import Linear
from sft.models.families import siglip
from sft.models.tower import Grid, TowerSpec


@dataclass(frozen=True, kw_only=True)
class Idefics3Tower(TowerSpec):
    def weights(self) -> Mapping[str, str]:
        projection = {"projector.projection.kernel": "model.connector.modality_projection.proj.weight"}
        return siglip.weights("model.vision_model.") | projection

    def projector(self) -> nnx.Module:
        return Projector(self)

    def position_embeddings(self, table: Array, patches: Grid) -> Array:
        """transformers finds a patch's row of the table from fractions in float32, and rounding moves some by one."""
        side = self.table_side
        borders, fractions = np.arange(1, side) / side, np.arange(side, dtype=np.float32) * np.float32(1 / side)
        found = jnp.asarray(np.searchsorted(borders.astype(np.float32), fractions, side="right"))
        return table[found[patches[..., 0]] * side + found[patches[..., 1]]]


class Projector(nnx.Module):
    def __init__(self, spec: TowerSpec) -> None:
        self.projection = Linear(spec.width * spec.merge**2, spec.output_size, ("mlp", "embed"))

    def __call__(self, x: Array) -> Array:
        return self.projection(x.reshape(*x.shape[:2], -1))


def tower(config: Mapping[str, Any], output_size: int, where: str) -> TowerSpec:
    return Idefics3Tower(**siglip.sizes(Idefics3Processor(config), where), output_size=output_size)
