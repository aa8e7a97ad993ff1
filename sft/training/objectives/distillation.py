"""Learning a frozen teacher's next-token probabilities."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from sft.data.batching.batches import Tokens
from sft.models.kernels.loss import Mix, summed_distillation
from sft.training.objectives.base import LOG_PROBS, Metrics, Model, Objective, loss_options, predict
from sft.training.objectives.cross_entropy import expert_metrics


@dataclass(frozen=True)
class Distillation(Objective):
    """For each supervised token, `alpha * T**2 * KL(teacher || student) + (1 - alpha) * cross-entropy`."""

    alpha: float
    temperature: float

    metrics = ("cross_entropy", "kl")
    method = "distillation"
    is_reverse: ClassVar[bool] = False

    def weight(self, batch: Tokens) -> jax.Array:
        return batch.weights.sum()

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        assert model.teacher is not None
        hidden, _, loads = predict(model, batch)
        teacher_factors = model.teacher.output_factors(predict(model.teacher, batch).hidden)
        mix = Mix(self.alpha, self.temperature, model.teacher.spec.logit_soft_cap, self.is_reverse)
        total, (log_probs, cross_entropy, kl) = summed_distillation(
            *model.base.output_factors(hidden),
            teacher_factors,
            batch.targets,
            batch.weights,
            mix,
            **loss_options(model.base),
        )
        return total, {"cross_entropy": cross_entropy, "kl": kl, LOG_PROBS: log_probs} | expert_metrics(loads)


class OnPolicyDistillation(Distillation):
    """For each token that the student sampled, `T**2 * KL(student || teacher)`. Its `alpha` is 1."""

    metrics = ()
    method = "on-policy distillation"
    is_reverse = True

    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        total, sums = super().loss(model, batch)
        return total, {name: value for name, value in sums.items() if name not in ("cross_entropy", LOG_PROBS)}
