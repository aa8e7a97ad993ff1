"""A model's architecture as plain values, with no family name and no run setting."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sft.models.mixers.mixer import Mixer

if TYPE_CHECKING:
    from sft.models.tower import TowerSpec


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True

    @property
    def rotary_factor(self) -> float:
        """Scales the rotated parts of queries and keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1)

    @property
    def query_factor(self) -> float:
        """Scales whole scores, in latent attention."""
        return self._gain(self.mscale_all_dim) ** 2

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


@dataclass(frozen=True)
class LongRopeScaling:
    """Each frequency has one divisor for examples of up to `original_length` tokens, and another for longer ones."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_length: int
    rotary_factor: float


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the highest frequencies, a `partial_rotary_factor` share of them, rotate. The others are zero."""

    partial_rotary_factor: float = 1.0
    factor: float = 1.0


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | ProportionalScaling | None = None
    sections: tuple[int, ...] = ()
    """Interleaved M-RoPE: how many frequencies follow an image token's time, its height and its width."""


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0
    """Added to the stored scale. Gemma stores its scales around zero."""


@dataclass(frozen=True)
class AttentionSpec:
    """The hyperparameters of softmax attention that the kernels need."""

    heads: int
    kv_heads: int
    head_dim: int
    query_scale: float
    rope: RopeSpec
    window: int | None = None
    soft_cap: float | None = None


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: str
    bias: bool = False
    fused: bool = False
    """The gate and up projections are one matrix, so that one LoRA adapter covers both, as in peft."""

    @property
    def projected_size(self) -> int:
        return 2 * self.width


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    active: int
    width: int
    activation: str
    normalize: bool
    """Make the chosen experts' scores add up to one."""
    sigmoid: bool = False
    """Score with a sigmoid and choose with a bias, instead of a softmax."""
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0
    shared: MlpSpec | None = None
    """An MLP that every token goes through."""
    gated_shared: bool = False
    """A learned sigmoid gate scales the shared MLP's output."""
    bias: bool = False
    """The router and the experts' projections have biases."""
    branch_norms: NormSpec | None = None
    """The router, the experts and the shared MLP each have norms of their own, and each expert has a learned gain."""

    @property
    def projected_size(self) -> int:
        """Activations per token that are saved for the backward pass. The routed experts save none."""
        return self.experts + (self.shared.projected_size if self.shared else 0)


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    mlp: MlpSpec | MoeSpec
    output_norms: bool = False
    """Also normalize what the mixer and the MLP add to the residual stream."""
    mixer_input_norm: bool = True
    mlp_input_norm: bool = True
    residual_scale: float = 1.0
    """Scales what the mixer and the MLP add."""
    stored_scale: bool = False
    """A number from the checkpoint scales the layer's output."""
    trained: frozenset[str] | None = None
    """The paths that `trainable_parameters_mask` selects. Layers that differ in this are not stacked."""


@dataclass(frozen=True)
class LayerGroup:
    """Layers `start` onwards: `pattern`, `repeats` times over. A group is one scan."""

    start: int
    pattern: tuple[LayerSpec, ...]
    repeats: int

    def layer_numbers(self, index: int) -> range:
        """The numbers, in the whole model, of the layers stacked at this index of the pattern."""
        return range(self.start + index, self.start + self.repeats * len(self.pattern), len(self.pattern))


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied_embeddings: bool
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
    padding_token: int | None = None
    """Looking this token up yields no gradient, as with `padding_idx` in PyTorch."""
    logit_scale: float = 1.0
    per_layer: MlpSpec | None = None
    """The width and activation of per-layer embeddings: a second table, from which every layer gets its own input."""
    load_balance_weight: float = 0.0
    """The weight in training of the routers' balancing loss."""
    two_way_images: bool = False
    """Whether the tokens of an image attend to each other both ways."""
    tower: "TowerSpec | None" = None
    """The vision tower, if it trains. A frozen one is no part of the decoder, which takes its features."""

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, MoeSpec) for layer in self.layers)

    @property
    def switch_length(self) -> int:
        """Past this length LongRoPE rotates every token differently, so a KV cache must be filled again."""
        return min(layer.mixer.switch_length or sys.maxsize for layer in self.layers)

    @property
    def groups(self) -> tuple[LayerGroup, ...]:
        """Splits the layers into scan groups. Each takes the repeating pattern that covers the most layers."""
        groups, start = [], 0
        while rest := self.layers[start:]:
            best = LayerGroup(start, rest[:1], 1)
            for period in range(1, len(rest) // 2 + 1):
                repeats = 1
                while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                    repeats += 1
                if repeats > 1 and repeats * period > best.repeats * len(best.pattern):
                    best = LayerGroup(start, rest[:period], repeats)
            groups.append(best)
            start += best.repeats * len(best.pattern)
        return tuple(groups)
