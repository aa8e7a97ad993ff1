"""Learning from pairs of a chosen and a rejected reply: DPO and ORPO. A pair counts by its row's weight."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sft.data.batching.batches import Tokens
from sft.models.kernels.mask import TokenPositions, attention_mask
from sft.models.tiling import in_tiles
from sft.training.objectives.base import PAIR_LOSSES, Metrics, Model, Objective, Preparation
from sft.training.objectives.reference import reference_log_probs

REWARD_METRICS = ("rewards_chosen", "rewards_rejected", "rewards_margin", "rewards_accuracy")
# A row has a place for a reply at every token, so a mask of all replies by all tokens would be quadratic.
REPLIES_AT_ONCE = 1024


class _Pairwise(Objective):
    inputs = ("reply_ends", "reply_starts", "reply_weights")
    unit = "pairs"
    uses_dropout = False  # Its noise would count as a reward, since the reference has none. TRL turns it off too.

    def weight(self, batch: Tokens) -> jax.Array:
        return _pair_weights(batch).sum()

    def reply_log_probs(self, model: Model, batch: Tokens) -> tuple[jax.Array, jax.Array]:
        """Each reply's summed log-probability and its length, in the order of `reply_ends`."""
        order = jax.lax.broadcasted_iota(jnp.int32, batch.ids.shape, 1)
        tokens = TokenPositions(order, batch.positions, batch.segment_ids, batch.subtree_ends)
        # A token is the target of the index before it.
        log_probs, weights = (jnp.roll(x, 1, axis=1)[:, None] for x in (self.log_probs(model, batch), batch.weights))

        def of_replies(_: Any, reply_ends: jax.Array, reply_starts: jax.Array) -> tuple[jax.Array, None]:
            ends = tokens.map(lambda x: jnp.take_along_axis(x, reply_ends, axis=1)[..., None])
            # A reply's tokens are those that its last one attends to, from its first position on. Some may be shared.
            is_in_reply = attention_mask(ends, tokens.map(lambda x: x[:, None]), None)
            is_in_reply &= batch.positions[:, None] >= reply_starts[..., None]
            is_in_reply &= weights != 0  # Not the turns between two of its replies.
            return jnp.stack([jnp.where(is_in_reply, log_probs, 0).sum(axis=-1), is_in_reply.sum(axis=-1)], -1), None

        replies = batch.loss_inputs["reply_ends"], batch.loss_inputs["reply_starts"]
        tiles = math.ceil(batch.ids.shape[1] / REPLIES_AT_ONCE)
        sums, _ = of_replies(0, *replies) if tiles == 1 else in_tiles(of_replies, replies, tiles)
        return sums[..., 0], sums[..., 1]

    def _sums(
        self, batch: Tokens, losses: jax.Array, rewards: jax.Array, **more: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        (chosen, rejected), weights = _sides(rewards), _pair_weights(batch)

        def weighted_sum(by_pair: jax.Array) -> jax.Array:
            return (weights * by_pair).sum(where=weights != 0)

        metrics = {"rewards_chosen": chosen, "rewards_rejected": rejected, "rewards_margin": chosen - rejected}
        metrics |= {"rewards_accuracy": jnp.float32(chosen > rejected)} | more
        return weighted_sum(losses), {name: weighted_sum(x) for name, x in metrics.items()} | {PAIR_LOSSES: losses}


@dataclass(frozen=True)
class Dpo(_Pairwise):
    beta: float
    label_smoothing: float

    prepared_inputs = ("reference",)
    metrics = (*REWARD_METRICS, "likelihood_accuracy")
    method = "DPO"

    def prepare(self, work: Preparation) -> dict[str, np.ndarray]:
        return {"reference": reference_log_probs(work, lambda model, batch: self.reply_log_probs(model, batch)[0])}

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        log_probs = self.reply_log_probs(model, batch)[0]
        rewards = self.beta * (log_probs - batch.loss_inputs["reference"])
        margin = jnp.subtract(*_sides(rewards))
        losses = (1 - self.label_smoothing) * jax.nn.softplus(-margin) + self.label_smoothing * jax.nn.softplus(margin)
        return self._sums(batch, losses, rewards, likelihood_accuracy=jnp.float32(jnp.greater(*_sides(log_probs))))


@dataclass(frozen=True)
class Orpo(_Pairwise):
    strength: float

    metrics = (*REWARD_METRICS, "cross_entropy", "odds_loss")
    method = "ORPO"

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        sums, lengths = self.reply_log_probs(model, batch)
        means = sums / jnp.maximum(lengths, 1)
        log_odds = means - jnp.log(-jnp.expm1(jnp.minimum(means, -1e-7)))  # A certain reply would have infinite odds.
        cross_entropy, odds_loss = -_sides(means)[0], jax.nn.softplus(-jnp.subtract(*_sides(log_odds)))
        parts = {"cross_entropy": cross_entropy, "odds_loss": odds_loss}
        return self._sums(batch, cross_entropy + self.strength * odds_loss, self.strength * means, **parts)


def _sides(by_reply: jax.Array) -> tuple[jax.Array, jax.Array]:
    return by_reply[:, :-1:2], by_reply[:, 1::2]


def _pair_weights(batch: Tokens) -> jax.Array:
    """Zero in the places that hold no pair."""
    return _sides(batch.loss_inputs["reply_weights"])[0]
