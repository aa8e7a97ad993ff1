"""The learning rate, the length of a run and its eval interval, for a user who gives none. See docs/training.md."""

import math
from collections.abc import Collection
from typing import Any

from sft.config.schema import Config

# The best rate for all weights falls about in inverse proportion to a model's width.
RATE_TIMES_WIDTH, NARROWEST, WIDEST = 0.1, 576, 5120
LORA_FACTOR, DPO_FACTOR = 10, 0.1
GRPO_RATE = 1e-6  # TRL's.
ENOUGH_UPDATES, MOST_EPOCHS = 150, 5
# Rows that were lengthened for a shared prefix hold more examples, so fewer updates will do.
ENOUGH_LONG_UPDATES = 100
EVALS, LONGEST_EVAL_INTERVAL, SHORTEST_CURVE = 6, 500, 10
# A train step takes about three times as long as an eval step, and generating as long again as the eval loss.
TRAIN_COST, GENERATING_COST = 3, 1
# The training between two evals should take this many times as long as an eval.
TRAINING_PER_EVAL = 4


def open_keys(config: Config, given: Collection[str]) -> list[str]:
    """The keys that are left to choose. The demo and synthetic data have recipes instead."""
    if config.recipe:
        return []
    is_open = {"learning_rate": True, "num_epoch": not config.steps, "eval_interval": config.evaluates}
    return [key for key in is_open if is_open[key] and key not in given]


def learning_rate(config: Config, width: int) -> float:
    rate = GRPO_RATE if config.reward else RATE_TIMES_WIDTH / min(max(width, NARROWEST), WIDEST)
    rate *= LORA_FACTOR if config.lora.enable_lora else 1
    rate *= DPO_FACTOR if config.use_dpo and config.dpo.algo == "dpo" else 1
    return float(f"{rate:.1g}")


def choose(
    config: Config, keys: Collection[str], width: int, epoch_updates: float, eval_updates: float, has_long_rows: bool
) -> dict[str, Any]:
    """Values for `keys`. The sizes of an epoch and of the eval set are in updates' worth of rows."""
    if config.samples:  # An update samples several replies to a prompt, and an eval one.
        epoch_updates, eval_updates = epoch_updates * config.rl.num_iterations, eval_updates / config.rl.num_generations
    enough = ENOUGH_LONG_UPDATES if has_long_rows else ENOUGH_UPDATES
    epochs = min(math.ceil(enough / epoch_updates), MOST_EPOCHS) if "num_epoch" in keys else config.num_epoch
    steps = config.steps or math.ceil(epochs * epoch_updates)
    eval_cost = eval_updates * (1 + GENERATING_COST * bool(config.all_eval_metrics)) / TRAIN_COST
    interval = max(min(steps / EVALS, LONGEST_EVAL_INTERVAL), TRAINING_PER_EVAL * eval_cost)
    interval = min(interval, steps / 3)  # A curve needs points in its middle.
    interval = interval if steps >= SHORTEST_CURVE else LONGEST_EVAL_INTERVAL
    chosen = {
        "learning_rate": learning_rate(config, width),
        "num_epoch": float(epochs),
        "eval_interval": math.ceil(interval),
    }
    return {key: chosen[key] for key in keys}
