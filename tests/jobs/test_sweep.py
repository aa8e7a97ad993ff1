"""Sweeps: each trial against the same run made alone, what they share, and how a sweep ends and goes on."""

import collections
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import sft
from sft import sweep
from sft.jobs import before_after
from sft.models import weights
from sft.setup import tokens
from sft.training.steps import TrainStep
from tests import tiny, vision

SAMPLED = {"reward": "chrf", "rl.num_generations": 2, "rl.max_new_tokens": 4, "rl.grpo_beta": 0.1, "packing": True}
SAMPLED |= {"lora.enable_lora": True, "eval_file": None}


@pytest.fixture
def keys(keys, use_devices):
    use_devices(1)
    return keys | {"per_device_batch_size": 4, "enable_checkpointing": True}


@pytest.fixture
def calls(monkeypatch):
    """Counts how often the data is prepared, the train step is traced, and a variable is read."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    for owner, name in [(tokens, "prepare_data"), (TrainStep, "_step"), (weights, "_sharded")]:
        count(owner, name)
    return counts


def by_name(runs):
    return {run.path.name: run for run in runs}


def last_checkpoint(run):
    folder = run.path / "checkpoints" / str(run.metrics[-1]["step"])
    return jax.device_get([ocp.PyTreeCheckpointer().restore(folder / item) for item in ("model", "optimizer")])


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_sweep_survives_a_divergence_and_a_signal_and_its_last_trial_equals_a_run_alone(
    keys, trained_once, calls, monkeypatch, capsys
):
    command = tiny.arguments(keys | {"learning_rate": "[1e30, 1e-4, 3e-3]"})
    write_report = before_after.write_report

    def signal_in_second_trial(folder):
        if folder.path.name.endswith("1e+30"):
            tiny.signal_at(monkeypatch, 2, signal.SIGTERM)
        write_report(folder)

    with monkeypatch.context() as patch:
        patch.setattr(before_after, "write_report", signal_in_second_trial)
        assert sweep.main(command) == 128 + signal.SIGTERM
    assert "learning_rate=1e+30 diverged" in capsys.readouterr().err
    assert {row["status"] for row in sft.list_runs(keys["base_output_directory"]).rows} == {"failed", "interrupted"}

    calls.clear()
    assert sweep.main(command) == 0
    assert (calls["prepare_data"], calls["_step"]) == (1, 1)
    output, runs = capsys.readouterr(), sft.list_runs(keys["base_output_directory"])
    assert "Resuming from step 2" in output.err and repr(runs) in output.out
    assert [(row["keys"], row["status"]) for row in runs.rows] == [
        ({"learning_rate": 3e-3}, "finished"),
        ({"learning_rate": 1e-4}, "finished"),
        ({"learning_rate": 1e30}, "failed"),
    ]
    # All weights train, so each trial overwrote those that it began with.
    assert tiny.learning(runs[0]) == tiny.learning(trained_once)
    np.testing.assert_equal(last_checkpoint(runs[0]), last_checkpoint(trained_once))
    (report,) = keys["base_output_directory"].glob("*.html")
    assert str(report) in output.out and all(name in report.read_text() for name in by_name(runs))


def test_a_trial_holds_no_array_of_the_one_before(keys, monkeypatch):
    live, call = [], TrainStep.__call__

    def measuring(*arguments):
        live.append(sum(array.nbytes for array in jax.live_arrays() if array.ndim > 1 and array.dtype == "float32"))
        return call(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", measuring)
    sft.run_sweep(**keys | {"steps": 1, "learning_rate": [1e30, 1e-3, 1e-2], "enable_checkpointing": False})
    weights_bytes = sum(path.stat().st_size for path in keys["model"].glob("*.safetensors"))
    assert len(live) == 3 and max(live) - live[0] < weights_bytes / 4


def test_adapters_share_their_base_and_a_trial_is_the_run_of_its_own_command(keys, calls, tmp_path, logs):
    keys |= {"run_name": None, "lora": True, "report_prompts": 1, "report_max_new_tokens": 64, "steps": 2}
    alone = sft.finetune(**keys | {"base_output_directory": tmp_path / "alone"})
    reads = calls.pop("_sharded")
    trial = by_name(sft.run_sweep(**keys | {"learning_rate": [0.1, keys["learning_rate"]]}))[alone.path.name]
    assert tiny.learning(trial) == tiny.learning(alone) and trial.answers == alone.answers
    assert trial.answers["examples"] and reads < calls["_sharded"] < 2 * reads
    assert "This is a new run" not in logs.text
    assert sft.finetune(**keys).path == trial.path and "already finished" in logs.text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_a_trial_outlives_stops_the_sweep(keys, monkeypatch, number):
    def finish_after_signal(settings, *arguments):
        with sft.process.StopSignal():
            signal.raise_signal(number)
        trained.append(settings.config.steps)

    trained = []
    monkeypatch.setattr("sft.jobs.train.train", finish_after_signal)
    with pytest.raises(sft.Interrupted, match="before trial 2 of 2") as stopped:
        sft.run_sweep(**keys | {"steps": [1, 2]})
    assert (trained, stopped.value.signal_number) == ([1], number)


def test_a_trial_that_will_not_fit_is_refused_before_any_trains(keys):
    with pytest.raises(sft.UserError, match=r"trial with per_device_batch_size=100000000: .* needs about"):
        sft.run_sweep(**keys | {"per_device_batch_size": [4, 10**8]})
    assert not keys["base_output_directory"].exists()


@pytest.mark.exhaustive
def test_a_sweep_in_which_all_diverge_fails_and_leaves_its_report(keys):
    with pytest.raises(sft.RunFailed, match="Every trial diverged"):
        sft.run_sweep(**keys | {"learning_rate": [1e30, 1e31]})
    assert len(list(keys["base_output_directory"].glob("*.html"))) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fixed", "axis", "values"),
    [
        ({"lora.lora_weight_qtype": "nf4", "lora.use_dora": True}, "lora.lora_rank", [2, 4]),
        ({"weights": "random", "lora.enable_lora": True}, "init_weights_seed", [0, 1]),
        ({"enable_data_shuffling": True, "lr_schedule_type": "cosine"}, "data_shuffle_seed", [0, 1]),
        ({"lr_schedule_type": "cosine", "opt_type": "muon", "trainable_parameters_mask": "mlp"}, "steps", [2, 4]),
        ({}, "adam_weight_decay", [0.0, 5.0]),
        (SAMPLED, "learning_rate", [0.1, 0.01]),
        ({"streaming": True}, "learning_rate", [0.1, 0.01]),
    ],
)
def test_any_axis_gives_the_runs_that_are_made_alone(keys, tmp_path, fixed, axis, values):
    keys |= fixed | {"run_name": None}
    alone = sft.finetune(**keys | {axis: values[1], "base_output_directory": tmp_path / "alone"})
    trials = by_name(sft.run_sweep(**keys | {axis: values}))
    assert tiny.learning(trials.pop(alone.path.name)) == tiny.learning(alone) != tiny.learning(*trials.values())


@pytest.mark.exhaustive
def test_a_trial_on_images_equals_the_run_alone(keys, seeing_model, tmp_path):
    keys |= {"model": seeing_model("idefics3"), "train_file": vision.write_chats(tmp_path, vision.conversations())}
    keys |= {"run_name": None, "eval_file": None, "max_image_size": 48, "max_target_length": 384, "steps": 2}
    alone = sft.finetune(**keys | {"base_output_directory": tmp_path / "alone"})
    trials = by_name(sft.run_sweep(**keys | {"learning_rate": [0.1, keys["learning_rate"]]}))
    assert tiny.learning(trials[alone.path.name]) == tiny.learning(alone)
