"""AdamW, its learning-rate schedule, and gradient clipping."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sft.config import Config


def learning_rate_schedule(config: Config, steps: int) -> optax.Schedule:
    """Maps the number of updates already made to the next one's learning rate."""
    peak = config.learning_rate or 0.0
    warmup = int(steps * (config.warmup_steps_fraction or 0.0))
    rest = steps - warmup
    if config.lr_schedule_type == "cosine":
        after = optax.cosine_decay_schedule(peak, max(rest - 1, 1), config.learning_rate_final_fraction)
    elif config.lr_schedule_type == "wsd":
        decay = min(int(steps * config.wsd_decay_steps_fraction), rest - 1)
        final = peak * config.learning_rate_final_fraction
        after = optax.linear_schedule(peak, final, decay, transition_begin=rest - decay - 1)
    else:
        after = optax.constant_schedule(peak)
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after], [warmup])


def create_optimizer(config: Config, schedule: optax.Schedule) -> optax.GradientTransformation:
    # No `inject_hyperparams`: Tunix would wait for the device each step to read the learning rate from it.
    threshold = config.gradient_clipping_threshold
    optimizer = optax.chain(
        optax.clip_by_global_norm(threshold) if threshold else optax.identity(),
        optax.adamw(schedule, config.adam_b1, config.adam_b2, config.adam_eps, weight_decay=config.adam_weight_decay),
    )

    # In bfloat16, a decay of 0.999 rounds to no decay at all, so the moments are float32 whatever the weights are.
    def widen(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    return optax.GradientTransformation(
        lambda params: optimizer.init(widen(params)),
        lambda updates, state, params=None: optimizer.update(widen(updates), state, widen(params)),
    )
