"""The vision tower of Gemma 3: SigLIP, and a projection of the mean of each token's patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx
from jaxtyping import Array

from sft.hf.processors import Gemma3Processor
from sft.models.basic import RMSNorm, parameter
from sft.models.families import siglip
from sft.models.kernels.matmul import matmul
from sft.models.spec import NormSpec
from sft.models.tower import TowerSpec


@dataclass(frozen=True, kw_only=True)
class Gemma3Tower(TowerSpec):
    def weights(self) -> Mapping[str, str]:
        return siglip.weights("model.vision_tower.") | {
            "projector.norm.scale": "model.multi_modal_projector.mm_soft_emb_norm.weight",
            "projector.matrix": "model.multi_modal_projector.mm_input_projection_weight",
        }

    def projector(self) -> nnx.Module:
        return Projector(self)


class Projector(nnx.Module):
    def __init__(self, spec: TowerSpec) -> None:
        self.norm = RMSNorm(spec.width, NormSpec(spec.eps, offset=1.0))
        self.matrix = parameter((spec.width, spec.output_size), (None, "embed"))

    def __call__(self, x: Array) -> Array:
        return matmul(self.norm(x.mean(axis=2)), self.matrix[...].astype(x.dtype), transposed=False)


def tower(config: Mapping[str, Any], output_size: int, where: str) -> TowerSpec:
    return Gemma3Tower(**siglip.sizes(Gemma3Processor(config), where), output_size=output_size)
