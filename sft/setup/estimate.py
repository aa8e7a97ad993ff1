"""The memory that a step needs, from shapes alone.

The counts of temporary arrays are read from XLA's buffer assignments for NVIDIA cards. `sft.plan` prints the compiler's
figure beside this one, and tests/setup/test_estimate.py holds them within a tenth of each other.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from sft.data.batching.batches import BatchShape
from sft.models.decoder import Decoder
from sft.models.kernels.grouped_experts import MOST_ASSIGNMENTS
from sft.models.kernels.loss import chunk_size, spreads_vocabulary
from sft.models.kernels.mask import SPLASH_QUERIES
from sft.models.layer import TILING_POLICIES
from sft.models.quantized import kernel_shape
from sft.models.spec import LayerSpec, MoeSpec
from sft.models.tiling import tile_count
from sft.setup.memory import local_size, resident
from sft.sharding import GATHERED_AXES, Layout, logical_axes

FLOAT32 = 4


@dataclass(frozen=True)
class StepEstimate:
    """All sizes are in bytes on one device. With the shapes of an `optimizer_state`, it is a train step."""

    model: Decoder
    layout: Layout
    shape: BatchShape
    remat_policy: str = "none"
    optimizer_state: Any = None
    offloads_optimizer: bool = False

    @property
    def peak(self) -> float:
        gradients = FLOAT32 * sum(self._trained_sizes)
        running_sum = gradients if self.shape.microbatches > 1 else 0
        saved = 0 if self.remat_policy == "offload" else self._saved
        in_a_layer = max(map(self._in_a_layer, set(self.model.spec.layers))) + self._layer_weights
        # A CPU keeps the gradients' buffers from one step to the next.
        in_the_loss = self._in_the_loss + (gradients if self.layout.platform == "cpu" else 0)
        in_the_passes = running_sum + saved + self._in_the_tower + max(gradients + in_a_layer, in_the_loss)
        if not self.offloads_optimizer:
            return resident(self.model, self.layout, self.optimizer_state) + in_the_passes
        # The update takes the parameters one after another, and brings each one's moments to the device.
        moments = self._optimizer * max(self._trained_sizes) / sum(self._trained_sizes)
        return resident(self.model, self.layout) + max(in_the_passes, gradients + moments)

    @property
    def on_host(self) -> float:
        inputs = self._saved if self.remat_policy == "offload" else 0
        return inputs + (self._optimizer if self.offloads_optimizer else 0)

    @property
    def _trains(self) -> bool:
        return self.optimizer_state is not None

    @property
    def _width(self) -> int:
        return jnp.dtype(self.model.dtype).itemsize

    @property
    def _tokens(self) -> float:
        ways = self.layout.ways("activation_batch") * self.layout.ways("activation_length")
        return self.shape.rows * self.shape.length / ways

    @cached_property
    def _trained_sizes(self) -> list[int]:
        return [local_size(x, self.layout) for _, _, x in self.model.parameters(self.model.trainable) if self._trains]

    @property
    def _optimizer(self) -> float:
        return resident(self.model, self.layout, self.optimizer_state) - resident(self.model, self.layout)

    @property
    def _saved(self) -> float:
        """What all layers keep from the forward pass for the backward one."""
        if not self._trains:
            return 0
        hidden, split = self.model.spec.hidden_size, self.layout.ways("activation_heads")
        if self.remat_policy in TILING_POLICIES:
            return self._tokens * self._width * hidden * len(self.model.spec.layers)
        # The layer's input and the mixer's output. The MLP's output is needed only by a norm after it.
        values = sum(
            (2 + layer.output_norms) * hidden + (layer.mixer.saved_size + layer.mlp.projected_size) / split
            for layer in self.model.spec.layers
        )
        return self._tokens * self._width * values * (1 if self.remat_policy == "minimal" else 3)

    @property
    def _in_the_tower(self) -> float:
        """For a vision tower that trains: the pixels, each layer's input, and one layer's activations and gradients."""
        if not (tower := self.model.spec.tower):
            return 0
        per_patch = (tower.layers if self._trains else 0) * tower.width + 12 * tower.width + 4 * tower.mlp_width
        return (
            self._tokens * self._width * (tower.merge**2 * per_patch + self.shape.microbatches * tower.pixels_per_token)
        )

    @property
    def _layer_weights(self) -> float:
        """One layer's matrices, gathered and in the compute type. Those of experts have a gradient beside them."""

        def gathered(variable: nnx.Variable) -> float:
            axes = [None if axis in GATHERED_AXES else axis for axis in logical_axes(variable)]
            shape = kernel_shape(variable)
            return math.prod(self.layout.sharding(axes, shape).shard_shape(shape)[1:])

        trained = {(path, layers) for path, layers, _ in self.model.parameters(self.model.trainable) if self._trains}
        by_stack: dict[range, float] = {}
        for path, layers, variable in self.model.base_parameters():
            if layers:
                copies = 2 if "exp" in logical_axes(variable) and (path, layers) in trained else 1
                by_stack[layers] = by_stack.get(layers, 0) + copies * gathered(variable)
        # A CPU's matmuls take a transposed copy.
        return max(by_stack.values()) * self._width * (2 if self.layout.platform == "cpu" else 1)

    def _in_a_layer(self, layer: LayerSpec) -> float:
        """The activations of the layer that is running, and their gradients."""
        hidden = self._tokens * self._width * self.model.spec.hidden_size
        in_either_half = 5 * hidden + max(self._in_the_mixer(layer), hidden + self._in_the_mlp(layer))
        return in_either_half if self._trains else in_either_half / 2

    def _in_the_mixer(self, layer: LayerSpec) -> float:
        layout, length = self.layout, self.shape.length
        parts, split = layout.ways("activation_length"), layout.ways("activation_heads")
        size = 3 * self._tokens * self._width * layer.mixer.saved_size
        size += layer.mixer.scratch_bytes(layout.platform, math.ceil(self._tokens))
        if parts > 1:
            # Each device holds the keys and values of whole sequences, and their gradients in float32.
            cached = jax.eval_shape(lambda: layer.mixer.empty_cache(1, length, self.model.dtype))
            rows = self.shape.rows / layout.ways("activation_batch")
            size += rows * sum(x.size for x in jax.tree.leaves(cached)) * (self._width + FLOAT32)
        return size / split + self._dense_mask

    @property
    def _dense_mask(self) -> float:
        """Splash takes a trie's mask for some queries at a time: 4 bytes a score, and as much for the backward pass."""
        queries = self.shape.length // self.layout.ways("activation_length")
        if not (self.shape.shares and self.model.kernel.name(queries) == "splash"):
            return 0
        return self._tokens / queries * min(queries, SPLASH_QUERIES) * self.shape.length * 4 * 2

    def _in_the_mlp(self, layer: LayerSpec) -> float:
        mlp, split = layer.mlp, self.layout.ways("activation_mlp")
        tokens = self._tokens / (tile_count(self._tokens) if self.remat_policy in TILING_POLICIES else 1)
        dense = mlp.shared if isinstance(mlp, MoeSpec) else mlp
        values = tokens * 5 * dense.width / split if dense else 0
        if isinstance(mlp, MoeSpec) and self.model.kernel.groups_experts:
            ways = self.layout.ways("exp")
            assignments = min(tokens * ways * min(mlp.active, mlp.experts / ways), MOST_ASSIGNMENTS)
            values += assignments * (2 * self.model.spec.hidden_size + 4 * mlp.width / split)
        return values * self._width

    @property
    def _in_the_loss(self) -> float:
        model, layout, all_tokens = self.model, self.layout, self.shape.rows * self.shape.length
        vocab = model.spec.vocab_size / layout.ways("activation_vocab")
        with layout.active():
            is_spread = spreads_vocabulary(all_tokens, model.embedding.shape)
        table = vocab * model.spec.hidden_size * (self._tokens / all_tokens if is_spread else 1)
        is_copied = model.embedding.dtype != model.dtype or local_size(model.embedding, layout) != model.embedding.size
        size = table * self._width if is_copied or layout.platform == "cpu" else 0
        size += table * FLOAT32 if self._trains and model.trains_output_table else 0
        logits = vocab * min(self._tokens, chunk_size(layout.platform))
        return size + logits * (FLOAT32 + self._width) + 3 * self._tokens * self._width * model.spec.hidden_size
