"""The vision tower of Gemma 3: SigLIP, and a projection of the mean of each token's patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx
from jaxtyping import Array

from sft.hf.processors.gemma3 import Gemma3Processor
from sft.models.basic import RMSNorm, parameter
from sft.models.families import maxtext, siglip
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


def published_key(name: str) -> str:
    if name.startswith(("model.vision_tower.", "model.multi_modal_projector.")):
        return name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")
    return f"language_model.{name}"


def _in_maxtext() -> dict[str, maxtext.Stored]:
    encoder, projector = "vision_encoder.Gemma3VisionEncoderLayer_0.", "vision_encoder.VisionEmbedder_0."
    block = encoder + "Transformer.encoderblock_{}."
    attention = block + "MultiHeadDotProductAttention_0."
    found = {
        "convolution": maxtext.Stored(encoder + "embedding.kernel", axes=(2, 3, 1, 0)),
        "convolution_bias": maxtext.vector(encoder + "embedding.bias"),
        "position_table": maxtext.Stored(encoder + "pos_embedding", transposed=False, has_unit_axis=True),
        "projector.norm.scale": maxtext.vector(projector + "mm_soft_embedding_norm.scale", offset=1.0),
        "projector.matrix": maxtext.Stored(projector + "mm_input_projection.w", transposed=False),
    }
    norms = {"blocks.attention_norm": block + "LayerNorm_0", "blocks.mlp_norm": block + "LayerNorm_1"}
    for ours, theirs in (norms | {"final_norm": encoder + "Transformer.encoder_norm"}).items():
        found |= {f"{ours}.{name}": maxtext.vector(f"{theirs}.{name}") for name in ("scale", "bias")}
    for ours, theirs, heads_axis in [
        ("q_proj", attention + "query", 0),
        ("k_proj", attention + "key", 0),
        ("v_proj", attention + "value", 0),
        ("o_proj", attention + "out", 1),
        ("up_proj", block + "MlpBlockViT_0.Dense_0", None),
        ("down_proj", block + "MlpBlockViT_0.Dense_1", None),
    ]:
        found[f"blocks.{ours}.kernel"] = maxtext.Stored(f"{theirs}.kernel", heads_axis=heads_axis)
        found[f"blocks.{ours}.bias"] = maxtext.vector(f"{theirs}.bias", heads_axis=0 if heads_axis == 0 else None)
    return {f"tower.{path}": stored for path, stored in found.items()}


MAXTEXT_WEIGHTS = _in_maxtext()
