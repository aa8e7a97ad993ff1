"""Supervised fine-tuning."""

from typing import Any

import jax

from sft.data.batching.batches import Tokens
from sft.models.kernels.loss import summed_cross_entropy, token_log_probs_and_greedy
from sft.models.moe import ExpertLoad
from sft.training.objectives.base import (
    EXPERT_LOADS,
    GREEDY,
    LEADS,
    LOG_PROBS,
    Metrics,
    Model,
    Objective,
    loss_options,
    predict,
)


class CrossEntropy(Objective):
    """The negative log-probability of the supervised tokens, as a mean by their weights."""

    metrics = ()

    def weight(self, batch: Tokens) -> jax.Array:
        return batch.weights.sum()

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        hidden, _, loads = predict(model, batch)
        factors = model.base.output_factors(hidden)
        total, log_probs = summed_cross_entropy(*factors, batch.targets, batch.weights, **loss_options(model.base))
        return total, {LOG_PROBS: log_probs} | expert_metrics(loads)

    def eval_loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        factors = model.base.output_factors(predict(model, batch).hidden)
        options = loss_options(model.base)
        log_probs, greedy, leads = token_log_probs_and_greedy(*factors, batch.targets, batch.weights, **options)
        return -(batch.weights * log_probs).sum(), {LOG_PROBS: log_probs, GREEDY: greedy, LEADS: leads}


def expert_metrics(loads: list[ExpertLoad]) -> dict[str, Any]:
    return {EXPERT_LOADS: ExpertLoad.of_layers(loads)} if loads else {}
