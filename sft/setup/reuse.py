"""What a job makes once and uses again, above all in the later trials of a sweep, and which keys each thing depends on.

Each key is a config less the keys that are known not to matter. So a new key costs a reuse, and never a wrong result.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from sft.config.load import stored_values
from sft.config.schema import BatchKeys, Config, ModelKeys, OptimizerKeys, OutputKeys, ShardingKeys

T = TypeVar("T")

# These decide each step's learning rate, which the train step takes as an argument, and what happens between steps.
LOOP_KEYS = {"learning_rate", "lr_schedule_type", "warmup_steps_fraction", "learning_rate_final_fraction"}
LOOP_KEYS |= {"wsd_decay_steps_fraction", "steps", "num_epoch", *OutputKeys.model_fields}
LOOP_KEYS |= {"eval_interval", "target_eval_loss", "early_stopping_patience"}
SEED_KEYS = {"data_shuffle_seed", "init_weights_seed"}
# A resumed trial has decided these where a new one has `auto`. The steps' keys hold the outcome, in `ModelOptions`.
OPTION_KEYS = {"cpu_matmul_dtype"}
ADAPTER_KEYS = {"lora_rank", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"}


class Reuse:
    """Keeps the latest thing of each kind."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, Any]] = {}

    def get(self, kind: str, key: Any, make: Callable[[], T]) -> T:
        """What was made for an equal `key`. Otherwise the earlier thing is dropped first, to free its memory."""
        if kind in self._kept and self._kept[kind][0] != key:
            del self._kept[kind]
        if kind not in self._kept:
            self._kept[kind] = key, make()
        return self._kept[kind][1]


def repositories_key(config: Config) -> dict[str, Any]:
    """For what is asked of the Hub about the model, the tokenizer and the teacher."""
    names = {"model", "revision", "tokenizer_path", "tokenizer_revision", "teacher_model", "teacher_revision"}
    return config.model_dump(include={*names, "weights", "dataset_type"})


def data_key(config: Config) -> dict[str, Any]:
    sections = (OptimizerKeys, BatchKeys, ShardingKeys)
    others = {name for section in sections for name in section.model_fields}
    others |= {"lora", "dpo", "distill_alpha", "distill_temperature", "init_weights_seed"}
    return _values_without(config, LOOP_KEYS | OPTION_KEYS | others)


def frozen_weights_key(keys: ModelKeys) -> dict[str, Any]:
    others: dict[str, Any] = {"lora": ADAPTER_KEYS, "remat_policy": True, "attention": True}
    others |= dict.fromkeys(OPTION_KEYS, True)
    if keys.weights == "pretrained":
        others["init_weights_seed"] = True
    return keys.model_dump(include=set(ModelKeys.model_fields), exclude=others)


def train_step_key(config: Config) -> dict[str, Any]:
    return _values_without(config, LOOP_KEYS | SEED_KEYS | OPTION_KEYS)


def eval_step_key(config: Config) -> dict[str, Any]:
    return _values_without(config, {*LOOP_KEYS, *SEED_KEYS, *OPTION_KEYS, *OptimizerKeys.model_fields})


def _values_without(config: Config, names: Collection[str]) -> dict[str, Any]:
    """`names` are keys, or groups of them."""
    return {key: value for key, value in stored_values(config).items() if key.partition(".")[0] not in names}
