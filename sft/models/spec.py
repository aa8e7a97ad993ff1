"""What a model is, with no family name and no run setting."""

from dataclasses import dataclass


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
class RopeSpec:
    theta: float
    scaling: LinearScaling | Llama3Scaling | None = None


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0
    """Added to the stored scale. Gemma stores its scales around zero."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    query_scale: float
    rope: RopeSpec
    window: int | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def projected_size(self) -> int:
        """Values that the input projections make of one token."""
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def pair_size(self) -> int:
        """Multiplications for one query and one key: their score, and the value's share of the output."""
        return 2 * self.heads * self.head_dim


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: str
    bias: bool = False

    @property
    def projected_size(self) -> int:
        return 2 * self.width


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec
    output_norms: bool = False
    """Also normalize what attention and the MLP add to the residual stream."""


@dataclass(frozen=True)
class LayerGroup:
    """Layers `start` onwards: `pattern`, `repeats` times over. A group is one scan."""

    start: int
    pattern: tuple[LayerSpec, ...]
    repeats: int

    def layer_numbers(self, slot: int) -> range:
        """The numbers, in the whole model, of the layers stacked at one place in the pattern."""
        return range(self.start + slot, self.start + self.repeats * len(self.pattern), len(self.pattern))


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

    @property
    def groups(self) -> tuple[LayerGroup, ...]:
        """Covers the layers from the front, each time with the repeating pattern that reaches furthest."""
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
