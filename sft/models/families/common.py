"""What the families share: reading `config.json`, and the usual tensor names."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sft.errors import UserError
from sft.models import spec
from sft.models.families.maxtext import MaxTextFormat
from sft.models.families.parts import Part
from sft.models.mixers.attention import AttentionMixer
from sft.models.mlp import ACTIVATIONS

ROPE_SCALINGS = {"linear": spec.LinearScaling, "llama3": spec.Llama3Scaling, "yarn": spec.YarnScaling}
ROPE_SCALINGS |= {"proportional": spec.ProportionalScaling, "longrope": spec.LongRopeScaling}
VISION_TENSORS = r"(^|\.)((vision|audio)_tower|multi_modal_projector|visual|vision_embedder|embed_(vision|audio))\."
VISION_TENSORS += r"|^model\.(vision_model|connector)\."
USUAL_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
# For the families to which transformers can add a balancing loss.
ROUTER_DEFAULTS = {"router_aux_loss_coef": 0.001}


def projections(module: str, *names: str, stored_as: str = "") -> dict[str, str]:
    return {
        f"{module}.{name}.{ours}": f"model.layers.{{}}.{stored_as or module}.{name}.{theirs}"
        for name in names
        for ours, theirs in [("kernel", "weight"), ("bias", "bias")]
    }


def in_layers(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: f"model.layers.{{}}.{theirs}" for ours, theirs in names.items()}


def fused_experts(gate_up: str, down: str) -> dict[str, str | Part]:
    """For a layer's experts stored in two tensors, with each expert's gate projection before its up projection."""
    gate_up, down = f"model.layers.{{}}.{gate_up}", f"model.layers.{{}}.{down}"
    return {
        "mlp.gate": Part(gate_up, lambda layer: slice(0, layer.mlp.width), axis=1),
        "mlp.up": Part(gate_up, lambda layer: slice(layer.mlp.width, None), axis=1),
        "mlp.down": down,
    }


# Our parameter paths, and Hugging Face's names for them. The first `{}` is the layer's number, a second the expert's.
USUAL_WEIGHTS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.scale": "model.norm.weight",
    "lm_head": "lm_head.weight",
    "attention_norm.scale": "model.layers.{}.input_layernorm.weight",
    "mlp_norm.scale": "model.layers.{}.post_attention_layernorm.weight",
    "self_attn.q_norm.scale": "model.layers.{}.self_attn.q_norm.weight",
    "self_attn.k_norm.scale": "model.layers.{}.self_attn.k_norm.weight",
    **projections("self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
    **projections("mlp", "gate_proj", "up_proj", "down_proj"),
}
MOE_WEIGHTS = USUAL_WEIGHTS | {
    "mlp.router": "model.layers.{}.mlp.gate.weight",
    **{f"mlp.{name}": f"model.layers.{{}}.mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")},
}
# How transformers 5 holds experts in memory, and may save them.
FUSED_EXPERTS = fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
FUSED_EXPERTS["mlp.router"] = MOE_WEIGHTS["mlp.router"]


@dataclass(frozen=True)
class HfConfig:
    values: Mapping[str, Any]
    where: str
    has_partial_rotary: bool = False
    """Whether the family follows `partial_rotary_factor`."""

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise UserError(f"{self.where}: {key} is missing.")
        return self.values[key]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def changed(self, **values: Any) -> "HfConfig":
        return replace(self, values={**self.values, **values})

    def refuse_unless(self, key: str, *supported: Any, advice: str = "") -> None:
        if self.get(key) is not None and self[key] not in supported:
            raise UserError(f"{self.where}: {key}={self[key]!r} is not supported. {advice}".strip())

    def activation(self, key: str) -> str:
        self.refuse_unless(key, *ACTIVATIONS, advice=f"These are: {', '.join(ACTIVATIONS)}.")
        return self[key]

    def attention(self, kind: type[AttentionMixer] = AttentionMixer, **differences: Any) -> AttentionMixer:
        """The usual attention, with `differences` in place of the fields that they name."""
        heads, bias = self["num_attention_heads"], bool(self.get("attention_bias"))
        head_dim = self.get("head_dim") or self["hidden_size"] // heads
        kv_heads = self.get("num_key_value_heads") or heads
        usual = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "query_scale": head_dim**-0.5}
        usual |= {"value_dim": head_dim, "rotary_dim": head_dim, "qkv_bias": bias, "out_bias": bias}
        rope = self.rope()
        if not isinstance(rope.scaling, spec.ProportionalScaling):
            usual["rotary_dim"] = int(head_dim * (self.rope_keys().get("partial_rotary_factor") or 1))
        return kind(**usual | differences, rope=rope)

    def mlp(self, bias: bool = False) -> spec.MlpSpec:
        return spec.MlpSpec(self["intermediate_size"], self.activation("hidden_act"), bias)

    def model(self, layers: Iterable[spec.LayerSpec]) -> spec.ModelSpec:
        padding = self.get("pad_token_id")
        model = spec.ModelSpec(
            vocab_size=self["vocab_size"],
            hidden_size=self["hidden_size"],
            layers=tuple(layers),
            norm=spec.NormSpec(self["rms_norm_eps"]),
            tied_embeddings=self["tie_word_embeddings"],
            padding_token=None if padding is None else padding % self["vocab_size"],
        )
        # transformers adds the balancing loss only with this flag, whatever the coefficient.
        if model.has_experts and self.get("output_router_logits"):
            return replace(model, load_balance_weight=self.get("router_aux_loss_coef") or 0.0)
        return model

    def rope_keys(self) -> "HfConfig":
        """Reads both spellings: `rope_scaling` beside `rope_theta`, and `rope_parameters`."""
        given = self.get("rope_scaling") or self.get("rope_parameters") or {}
        defaults = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        defaults["rope_type"] = given.get("type", "default")
        defaults["original_max_position_embeddings"] = self.get("max_position_embeddings")
        # As in transformers, a top-level value of this key takes precedence.
        outer = {key: self[key] for key in ["original_max_position_embeddings"] if self.get(key)}
        return HfConfig(defaults | given | outer, self.where)

    def for_layers(self, kind: str) -> "HfConfig":
        """The config for layers of one of the `layer_types`, where `rope_parameters` has a part for each."""
        by_kind = self.get("rope_parameters") or {}
        return self.changed(rope_parameters=by_kind[kind], rope_scaling=None) if kind in by_kind else self

    def rope(self) -> spec.RopeSpec:
        rope = self.rope_keys()
        rope.refuse_unless("rope_type", "default", *ROPE_SCALINGS, advice=f"These are: {', '.join(ROPE_SCALINGS)}.")
        if not self.has_partial_rotary and rope["rope_type"] != "proportional":
            rope.refuse_unless("partial_rotary_factor", 1)
        if not (scaling := ROPE_SCALINGS.get(rope["rope_type"])):
            return spec.RopeSpec(rope["rope_theta"])
        if scaling is spec.LongRopeScaling:
            for key in ("short_mscale", "long_mscale"):
                rope.refuse_unless(key)
            original = rope["original_max_position_embeddings"]
            stretch = max(1, rope.get("factor") or self["max_position_embeddings"] / original)
            gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original))
            short, long = tuple(rope["short_factor"]), tuple(rope["long_factor"])
            return spec.RopeSpec(rope["rope_theta"], spec.LongRopeScaling(short, long, original, gain))
        fields = dataclasses.fields(scaling)
        names = [f.name for f in fields if f.default is dataclasses.MISSING or rope.get(f.name) is not None]
        return spec.RopeSpec(rope["rope_theta"], scaling(**{name: rope[name] for name in names}))

    def layer_types(self, other: str, is_other: Callable[[int], bool]) -> list[str]:
        """Each layer's kind: full_attention or `other`. `is_other` decides when there is no `layer_types`."""
        count = self["num_hidden_layers"]
        kinds = self.get("layer_types") or [other if is_other(i) else "full_attention" for i in range(count)]
        if len(kinds) != count or set(kinds) - {other, "full_attention"}:
            raise UserError(f"{self.where}: layer_types must give {other} or full_attention {count} times.")
        return kinds

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        kinds = self.layer_types("sliding_attention", slides)
        return [self.get("sliding_window") if kind == "sliding_attention" else None for kind in kinds]

    def experts(self, count: int, width: int, **differences: Any) -> spec.MoeSpec:
        """The usual softmax router, whose chosen experts' scores add up to one."""
        usual = {"activation": self.activation("hidden_act"), "normalize": True}
        return spec.MoeSpec(count, self["num_experts_per_tok"], width, **usual | differences)


@dataclass(frozen=True)
class Family:
    spec_from_hf: Callable[[HfConfig], spec.ModelSpec]
    weights: Mapping[str, str | Part]
    """Where each of our parameters is stored. Import and export both follow this table."""
    defaults: dict[str, Any]
    """What transformers assumes for keys that a `config.json` leaves out."""
    other_experts: Mapping[str, str | Part] = field(default_factory=dict)
    """Replaces entries of `weights` for checkpoints that store their experts this way."""
    other_tensors: Callable[[spec.ModelSpec], str] = lambda model: "(?!)"
    """A pattern for stored tensors that the model does not use, besides those of a vision or audio encoder."""
    peft_experts: str | None = "model.layers.{}.mlp.experts"
    """The transformers module that holds the experts, as `gate_up_proj` and `down_proj`."""
    maxtext: MaxTextFormat | None = None
    """How MaxText stores the family. Without it, `load_parameters_path` and `format=maxtext` are refused."""
    ollama_imports: bool = False
    """Whether `ollama create` makes a working model of its Hugging Face folder. Any family's GGUF file works."""
    vllm_refuses: tuple[str, ...] = ()
    """The precisions in which vLLM does not run it."""
    text_module: str = "language_model"
    """What a multimodal model in transformers calls it."""

    def as_stored(self, names: Iterable[str]) -> "Family":
        """The family with the table that suits a checkpoint of these tensors."""
        other = self.other_experts.get("mlp.down")
        if other and any(name.endswith(str(other).rpartition("{}")[2]) for name in names):
            return replace(self, weights={**self.weights, **self.other_experts})
        return self

    def with_tower(self, names: Mapping[str, str]) -> "Family":
        """The family with a vision tower in its table. `names` are the tower's `weights()`."""
        return replace(self, weights={**self.weights, **{f"tower.{path}": name for path, name in names.items()}})

    def unused_tensors(self, model: spec.ModelSpec) -> str:
        return rf"rotary_emb\.inv_freq$|{VISION_TENSORS}|{self.other_tensors(model)}"
