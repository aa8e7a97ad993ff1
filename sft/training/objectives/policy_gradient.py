"""GRPO: learning from the rewards of the model's own replies, with the loss that TRL uses by default."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from sft.data.batching.batches import GROUP_INPUTS, Tokens
from sft.models.decoder import Decoder
from sft.models.kernels.loss import chunk_size, token_log_probs
from sft.training.objectives.base import Metrics, Model, Objective, predict
from sft.training.objectives.cross_entropy import expert_metrics


@dataclass(frozen=True)
class Grpo(Objective):
    """For each sampled token, `-min(ratio * A, clip(ratio) * A) + beta * ratio * KL`, as a mean over all of them.

    `A` is the advantage of the token's reply, and `ratio` its probability over the one that it was sampled with.
    """

    beta: float
    epsilon: float
    temperature: float
    reuses_samples: bool
    """Without it, the weights are those that sampled, and the ratio is 1."""

    inputs = GROUP_INPUTS
    metrics = ()
    unit = "prompts"  # An eval takes the mean reward of one answer to each.
    uses_dropout = False  # Sampling has none, so its noise would count in the ratio.
    method = "GRPO"

    def weight(self, batch: Tokens) -> jax.Array:
        return batch.weights.sum() + batch.loss_inputs["left_out_tokens"].sum()

    def log_probs(self, model: Model, batch: Tokens) -> jax.Array:
        return self._log_probs(model.base, predict(model, batch).hidden, batch)

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        (hidden, _, loads), inputs = predict(model, batch), batch.loss_inputs
        log_probs = self._log_probs(model.base, hidden, batch)
        sampled = inputs["sampled_log_probs"] if self.reuses_samples else jax.lax.stop_gradient(log_probs)
        ratio, low, high = jnp.exp(log_probs - sampled), 1 - self.epsilon, 1 + self.epsilon
        # A token that replies share has the sum of their advantages. Each sign is clipped on another side.
        positive, negative = inputs["positive_advantages"], inputs["negative_advantages"]
        total = -(positive * jnp.minimum(ratio, high) + negative * jnp.maximum(ratio, low)).sum()
        sums = expert_metrics(loads)
        if self.reuses_samples:
            sums["outside_clip_range"] = (batch.weights * ((ratio < low) | (ratio > high))).sum()
        if self.beta:
            gap = inputs["reference_log_probs"] - log_probs
            sums["kl"] = (batch.weights * ratio * (jnp.expm1(gap) - gap)).sum()
            total += self.beta * sums["kl"]
        return total, sums

    def _log_probs(self, model: Decoder, hidden: jax.Array, batch: Tokens) -> jax.Array:
        """At the sampling temperature. It divides the logits after their soft cap, and so divides the cap too."""
        (hidden, table), cap = model.output_factors(hidden), model.spec.logit_soft_cap
        options = {"cap": cap and cap / self.temperature, "chunk": chunk_size(model.kernel.platform)}
        return token_log_probs(hidden / self.temperature, table, batch.targets, batch.weights, **options)
