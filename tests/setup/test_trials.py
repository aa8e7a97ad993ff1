"""From a sweep's keys to its trials, and what each trial may take over from the one before."""

import numpy as np
import pytest

import sft
from sft.config.axes import find_axes
from sft.setup import reuse
from sft.setup.settings import for_training
from sft.setup.trials import make_trials

KEYS = {"model": "smollm2-135m", "train_file": "train.csv", "lora.enable_lora": True}


@pytest.mark.parametrize(
    ("keys", "axes"),
    [
        ({"learning_rate": "[1e-4, 3e-4]"}, {"learning_rate": ["1e-4", "3e-4"]}),
        ({"lora": {"lora_rank": range(4, 6)}, "steps": (9,)}, {"lora.lora_rank": [4, 5], "steps": [9]}),
        ({"learning_rate": np.array([0.5, 0.25]), "steps": np.int64(3)}, {"learning_rate": [0.5, 0.25]}),
        ({"max_target_length": "[auto,64]"}, {"max_target_length": ["auto", "64"]}),
        ({"opt_type": ["sgd"], "packing": "[true]"}, {"opt_type": ["sgd"], "packing": ["true"]}),
        ({"train_file": "[a.csv, b.csv]", "eval_metrics": ["f1"], "system_prompt": "[1, 2]", "run_name": "[1]"}, {}),
        ({"learning_rate": "0,001", "stpes": [1]}, {}),
    ],
)
def test_a_list_is_an_axis_only_for_a_number_or_a_choice(keys, axes):
    assert find_axes(keys) == axes


def test_each_trial_has_the_settings_and_the_name_of_the_same_run_made_alone():
    trials = make_trials(KEYS | {"learning_rate": "[1e-4, 0.0001, 3e-4]", "lora.lora_rank": [4, 8]})
    wanted = [(4, 1e-4), (4, 3e-4), (8, 1e-4), (8, 3e-4)]  # The rank varies slowest, since it needs a new step.
    alone = [for_training(KEYS | {"lora.lora_rank": rank, "learning_rate": rate}) for rank, rate in wanted]
    assert [trial.settings for trial in trials] == alone
    assert str(trials[1]) == "lora.lora_rank=4 learning_rate=0.0003"


def test_a_given_name_begins_the_name_of_each_trial():
    trials = make_trials(KEYS | {"run_name": "a", "num_epoch": "[2, 0.5]", "lora.lora_alpha": "[null]"})
    names = [trial.settings.config.run_name for trial in trials]
    assert names == ["a-lora_alpha-null-num_epoch-2", "a-lora_alpha-null-num_epoch-0.5"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rate": 1e-4}, "needs a list"),
        ({"learning_rate": "[]"}, "no value to try"),
        ({"learning_rate": "[1e-4, 3e-4"}, "learning_rate:1: not valid YAML"),
        ({"learning_rate": "[1e-4, -1]"}, "learning_rate=-1"),
        ({"learning_rate": [[1e-4]]}, "valid number"),
        ({"learning_rat": [1e-4], "steps": [1]}, "Did you mean learning_rate"),
        ({"learning_rat": [1e-4]}, "Did you mean learning_rate"),
        ({"process_id": [0, 1]}, "cannot be an axis"),
    ],
)
def test_a_mistake_in_any_trial_is_refused_at_once(keys, message):
    with pytest.raises(sft.UserError, match=message):
        make_trials(KEYS | keys)


def test_training_points_a_list_to_the_sweep():
    with pytest.raises(sft.UserError, match="use sft sweep"):
        sft.finetune(**KEYS, learning_rate=[1e-4, 3e-4])


@pytest.mark.parametrize(
    ("change", "made_anew"),
    [
        ({"learning_rate": 0.5, "num_epoch": 3, "warmup_steps_fraction": 0.5, "init_weights_seed": 1}, set()),
        ({"adam_weight_decay": 0.5}, {"train_step"}),
        ({"lora.lora_alpha": 3}, {"train_step", "eval_step"}),
        ({"data_shuffle_seed": 1}, {"data"}),
        ({"max_target_length": 64}, {"data", "train_step", "eval_step"}),
        ({"lora.lora_weight_qtype": "nf4"}, {"frozen_weights", "train_step", "eval_step"}),
    ],
)
def test_only_what_depends_on_a_key_is_made_anew(change, made_anew):
    before, after = for_training(KEYS).config, for_training(KEYS | change).config
    keys = {name: getattr(reuse, f"{name}_key") for name in ("data", "frozen_weights", "train_step", "eval_step")}
    assert {name for name, key in keys.items() if key(before) != key(after)} == made_anew


def test_random_weights_follow_their_seed():
    configs = [for_training(KEYS | {"weights": "random", "init_weights_seed": seed}).config for seed in (0, 1)]
    assert reuse.frozen_weights_key(configs[0]) != reuse.frozen_weights_key(configs[1])
