"""What the families share: reading `config.json`, and the usual tensor names."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sft.errors import UserError
from sft.models.mlp import ACTIVATIONS
from sft.models.spec import LinearScaling, Llama3Scaling, ModelSpec, RopeSpec

ROPE_SCALINGS = {"linear": LinearScaling, "llama3": Llama3Scaling}

# Our parameter paths, and Hugging Face's names for them. `{}` is the layer's number.
USUAL_WEIGHTS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.scale": "model.norm.weight",
    "lm_head": "lm_head.weight",
    "attention_norm.scale": "model.layers.{}.input_layernorm.weight",
    "mlp_norm.scale": "model.layers.{}.post_attention_layernorm.weight",
} | {
    f"{module}.{name}_proj.{ours}": f"model.layers.{{}}.{module}.{name}_proj.{theirs}"
    for module, names in [("self_attn", ["q", "k", "v", "o"]), ("mlp", ["gate", "up", "down"])]
    for name in names
    for ours, theirs in [("kernel", "weight"), ("bias", "bias")]
}


@dataclass(frozen=True)
class HfConfig:
    values: Mapping[str, Any]
    where: str

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise UserError(f"{self.where}: {key} is missing.")
        return self.values[key]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def refuse_unless(self, key: str, *supported: Any, advice: str = "") -> None:
        if self.get(key) is not None and self[key] not in supported:
            raise UserError(f"{self.where}: {key}={self[key]!r} is not supported. {advice}".strip())

    def activation(self, key: str) -> str:
        self.refuse_unless(key, *ACTIVATIONS, advice=f"These are: {', '.join(ACTIVATIONS)}.")
        return self[key]

    def padding_token(self) -> int | None:
        token = self.get("pad_token_id")
        return None if token is None else token % self["vocab_size"]

    def rope(self) -> RopeSpec:
        """Reads both spellings: `rope_scaling` beside `rope_theta`, and `rope_parameters`."""
        given = self.get("rope_scaling") or self.get("rope_parameters") or {}
        defaults = {"rope_type": given.get("type", "default"), "original_max_position_embeddings": None}
        defaults |= {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        rope = HfConfig(defaults | given, self.where)
        rope.refuse_unless("partial_rotary_factor", 1)
        rope.refuse_unless("rope_type", "default", *ROPE_SCALINGS, advice=f"These are: {', '.join(ROPE_SCALINGS)}.")
        if scaling := ROPE_SCALINGS.get(rope["rope_type"]):
            return RopeSpec(rope["rope_theta"], scaling(*(rope[field.name] for field in dataclasses.fields(scaling))))
        return RopeSpec(rope["rope_theta"])

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """Each layer's window. `slides` says which layers have one when there is no `layer_types`."""
        count = self["num_hidden_layers"]
        kinds = self.get("layer_types") or [("sliding" if slides(i) else "full") + "_attention" for i in range(count)]
        if len(kinds) != count or set(kinds) - {"sliding_attention", "full_attention"}:
            raise UserError(f"{self.where}: layer_types must give sliding_attention or full_attention {count} times.")
        return [self.get("sliding_window") if kind == "sliding_attention" else None for kind in kinds]


@dataclass(frozen=True)
class Family:
    spec_from_hf: Callable[[HfConfig], ModelSpec]
    weights: Mapping[str, str]
    defaults: dict[str, Any]
    """What transformers assumes for keys that a `config.json` leaves out."""
