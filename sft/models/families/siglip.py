"""SigLIP's vision transformer, which is the tower of Gemma 3 and of SmolVLM."""

from typing import Any

from sft.hf.processors.base import ImageProcessor
from sft.models.families.common import HfConfig
from sft.models.tower import with_biases

BLOCK_MODULES = {
    "blocks.attention_norm": "layer_norm1",
    **{f"blocks.{name}_proj": f"self_attn.{name}_proj" for name in "qkv"},
    "blocks.o_proj": "self_attn.out_proj",
    "blocks.mlp_norm": "layer_norm2",
    "blocks.up_proj": "mlp.fc1",
    "blocks.down_proj": "mlp.fc2",
}


def sizes(processor: ImageProcessor, where: str) -> dict[str, Any]:
    """The fields of a `TowerSpec`, apart from its output's size."""
    vision = HfConfig(processor.vision, where)
    vision.refuse_unless("num_channels", 3)
    return {
        "layers": vision["num_hidden_layers"],
        "width": vision["hidden_size"],
        "mlp_width": vision["intermediate_size"],
        "heads": vision["num_attention_heads"],
        "activation": vision.activation("hidden_act"),
        "eps": vision["layer_norm_eps"],
        "patch": processor.patch,
        "merge": processor.merge,
        "table_side": vision["image_size"] // processor.patch,
    }


def weights(prefix: str) -> dict[str, str]:
    return {
        "convolution": f"{prefix}embeddings.patch_embedding.weight",
        "convolution_bias": f"{prefix}embeddings.patch_embedding.bias",
        "position_table": f"{prefix}embeddings.position_embedding.weight",
        **with_biases(BLOCK_MODULES, prefix + "encoder.layers.{}."),
        **with_biases({"final_norm": "post_layernorm"}, prefix),
    }
