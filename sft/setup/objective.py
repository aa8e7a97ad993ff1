"""Which objective a job's keys ask for."""

from typing import Any

from sft.config.schema import Config
from sft.errors import UserError
from sft.training.objectives.base import Objective
from sft.training.objectives.cross_entropy import CrossEntropy
from sft.training.objectives.distillation import Distillation, OnPolicyDistillation
from sft.training.objectives.policy_gradient import Grpo
from sft.training.objectives.preference import Dpo, Orpo


def choose_objective(config: Config, own: Any = None) -> Objective:
    """`own` is an objective that was given from Python."""
    if own is not None:
        if not isinstance(own, Objective):
            raise UserError(f"objective={own!r}: give an instance of a subclass of sft.Objective.")
        return own
    if config.use_dpo:
        dpo = config.dpo
        return Dpo(dpo.dpo_beta, dpo.dpo_label_smoothing) if dpo.algo == "dpo" else Orpo(dpo.orpo_lambda)
    if config.reward:
        rl = config.rl
        return Grpo(rl.grpo_beta, rl.grpo_epsilon, rl.temperature, reuses_samples=rl.num_iterations > 1)
    if config.distill_on_policy:
        return OnPolicyDistillation(1.0, config.distill_temperature)
    return Distillation(config.distill_alpha, config.distill_temperature) if config.teacher_model else CrossEntropy()


def is_supervised(objective: Objective) -> bool:
    """Whether it is plain cross-entropy."""
    return type(objective) is CrossEntropy


def describe_method(config: Config) -> str:
    """What was trained and how, for a model card."""
    trained = f"LoRA of rank {config.lora.lora_rank}" if config.lora.enable_lora else "all weights"
    trained = "some weights" if config.trainable_parameters_mask else trained
    method = choose_objective(config).method
    return f"{trained}, by {method}" if method else trained
