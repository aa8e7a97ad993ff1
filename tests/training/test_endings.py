"""However a run ends, its finished steps are logged once, its last good state is saved, and it resumes exactly."""

import contextlib
import json
import os
import pty
import random
import signal
import termios
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

import sft
from sft import evaluate, train
from sft.data.batching import batches
from sft.setup import weights
from sft.storage import checkpoints
from sft.storage.run_folder import RunFolder
from tests import reference, tiny
from tests.metrics.test_metrics import assert_tensorboard_equals_metrics
from tests.tiny import learning, signal_at

EPOCHS = {"packing": True, "enable_data_shuffling": True, "steps": 9, "eval_interval": 2, "lr_schedule_type": "cosine"}


@pytest.fixture
def keys(keys):
    return keys | {"enable_checkpointing": True}


def saved(run):
    return checkpoints.saved_steps(run.path / "checkpoints")


def opened(keys):
    return sft.open_run(keys["base_output_directory"] / keys["run_name"])


@pytest.mark.parametrize(("number", "lora"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_saves_and_the_same_call_resumes_exactly(finetune, keys, monkeypatch, number, lora):
    settings = EPOCHS | {"lora.enable_lora": lora, "per_device_batch_size": 2}
    whole = finetune(run_name="whole", **settings)
    signal_at(monkeypatch, 4, number)
    with pytest.raises(sft.Interrupted, match="checkpoint of step 4"):
        finetune(**settings)
    # The eval of step 4 was cut short, and is left for the next attempt.
    assert [line["step"] for line in opened(keys).metrics] == [0, 1, 2, 2, 3, 4]
    resumed = finetune(**settings)
    assert learning(resumed) == learning(whole)
    assert_tensorboard_equals_metrics(resumed)


def test_a_killed_run_resumes_and_a_terminal_shows_a_bar(finetune, keys):
    settings = keys | EPOCHS | {"steps": 40, "checkpoint_period": 3, "per_device_batch_size": 2}
    whole = finetune(**settings | {"run_name": "whole"})
    for lines in (9, 30):
        reader, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 100))
        with tiny.start("train", settings, stderr=terminal, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}) as process:
            os.close(terminal)
            shown = b""
            while len(RunFolder(whole.path.with_name("run")).metrics()) < lines:
                shown += os.read(reader, 4096)
            process.kill()
        os.close(reader)
        assert b" left" in shown and b"%|" in shown
    assert learning(finetune(**settings)) == learning(whole)
    assert_tensorboard_equals_metrics(opened(keys))


@pytest.mark.exhaustive
def test_twenty_kills_at_random_moments_change_no_loss(finetune, keys):
    settings = keys | EPOCHS | {"steps": 400, "checkpoint_period": 5, "per_device_batch_size": 1}
    whole, draw, in_mid_save = finetune(4, **settings | {"run_name": "whole"}), random.Random(0), 0
    folder = RunFolder(whole.path.with_name("run"))
    for kill, lines in enumerate(sorted(draw.sample(range(5, len(whole.metrics) - 60), 20))):
        with tiny.start("train", settings) as process:
            next(line for line in process.stderr if "tokens/s" in line)
            while len(folder.metrics()) < lines or (kill % 2 and not any(folder.checkpoints.glob("*tmp*"))):
                assert process.poll() is None
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.03))
            process.kill()
        in_mid_save += any(folder.checkpoints.glob("*tmp*"))
    print(f"{in_mid_save} kills left a save half done")
    assert in_mid_save >= 5
    assert learning(finetune(4, **settings)) == learning(whole)
    assert_tensorboard_equals_metrics(opened(keys))


def test_a_checkpoint_resumes_on_another_mesh(finetune, keys, chats, eval_chats):
    finetune(4, steps=2, eval_interval=-1)
    expected = reference.full(keys["model"], chats, eval_chats)
    run = finetune(2, ici_tensor_parallelism=2)
    assert tiny.column(run, "learning/loss") == pytest.approx(expected["learning/loss"], rel=1e-4)
    assert run.evaluate()["eval/avg_loss"] == pytest.approx(expected["eval/avg_loss"][1], rel=1e-4)


def test_reaching_the_target_loss_ends_the_run_at_that_step(finetune):
    losses = tiny.column(finetune(run_name="whole", eval_interval=1), "eval/avg_loss")
    run = finetune(eval_interval=1, target_eval_loss=losses[2])
    assert (run.metrics[-1]["step"], saved(run), run.summary["status"]) == (2, [1, 2], "target_reached")


def test_the_newest_checkpoints_stay_and_the_best_one(finetune):
    # At this rate the model soon overfits, so the best step is an early one.
    run = finetune(steps=12, learning_rate=0.2, eval_interval=1, checkpoint_period=1)
    best = int(np.argmin(tiny.column(run, "eval/avg_loss")[1:])) + 1
    assert best < 11
    assert saved(run) == [best, 11, 12]


def test_a_nan_names_its_step_and_rows_and_saves_the_state_before_it(keys, use_devices, tmp_path, monkeypatch, capsys):
    use_devices(1)
    rows = tiny.conversations(24, seed=1)
    rows[9]["messages"][0]["content"] = "!"
    poisoned, load = tiny.make_tokenizer().convert_tokens_to_ids("!"), weights.load_model

    def load_with_a_huge_embedding(*arguments):
        model = load(*arguments)
        model.embedding[...] = model.embedding[...].at[poisoned].set(3e38)
        model.spec = model.spec.__class__(**vars(model.spec) | {"embedding_scale": 2.0})
        return model

    monkeypatch.setattr(weights, "load_model", load_with_a_huge_embedding)
    keys |= {"train_file": tiny.write_jsonl(tmp_path / "bad.jsonl", rows), "per_device_batch_size": 4, "steps": 6}
    assert train.main(tiny.arguments(keys | {"eval_interval": 1})) == 1
    message = capsys.readouterr().err
    assert "At step 3 the loss is nan" in message and "bad.jsonl:10" in message and "bad.jsonl:8" not in message
    run = opened(keys)
    assert ([line["step"] for line in run.metrics], saved(run)) == ([0, 1, 1, 2, 2], [1, 2])
    assert run.evaluate()["eval/avg_loss"] == run.metrics[-1]["eval/avg_loss"]


def test_weights_that_hold_a_nan_are_never_saved(finetune, keys, tmp_path):
    model, rows = tiny.make_model("llama"), tiny.conversations(24, seed=1)
    model.model.embed_tokens.weight.data[tiny.make_tokenizer().convert_tokens_to_ids("!")] = float("nan")
    model.save_pretrained(tmp_path / "poisoned")
    rows[5]["messages"][0]["content"] = "!"
    with pytest.raises(sft.RunFailed, match=r"At step 2 the loss is nan.*train_file:6.*no checkpoint"):
        finetune(model=tmp_path / "poisoned", tokenizer_path=keys["model"], train_file=rows)


def test_data_that_fails_midway_loses_no_finished_step(finetune, keys, monkeypatch):
    assemble = batches.assemble

    def fail_on_the_third_batch(split, rows, *shape):
        if split.name == "train" and 8 in rows:
            raise OSError("the disk went away")
        return assemble(split, rows, *shape)

    monkeypatch.setattr(batches, "assemble", fail_on_the_third_batch)
    with pytest.raises(OSError, match="the disk went away"):
        finetune()
    run = opened(keys)
    assert ([line["step"] for line in run.metrics], saved(run), run.summary["status"]) == ([0, 1, 2], [2], "failed")


def test_a_full_disk_is_explained_and_the_earlier_checkpoint_survives(finetune, trained, monkeypatch):
    def finalize(self, directory):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", finalize)
    with pytest.raises(sft.RunFailed, match=r"is the disk full\? The one of step 3 is intact"):
        finetune(steps=4, max_num_checkpoints_to_keep=1)
    assert trained.evaluate()["eval/avg_loss"] == tiny.column(trained, "eval/avg_loss")[1]


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(
    finetune, trained, keys, chats, eval_chats, logs, damage
):
    (trained.path / "summary.json").unlink()  # As after a kill.
    file = max(
        (p for p in (trained.path / "checkpoints/3/model").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size
    )
    content = file.read_bytes()
    file.write_bytes(content[:100] if damage == "cut" else content[:5000] + bytes(64) + content[5064:])
    reference.assert_matches(finetune(), reference.full(keys["model"], chats, eval_chats))
    assert "checkpoints/3 is damaged" in logs.text


def test_evaluate_prints_one_object_for_a_model_or_a_run(trained, keys, chats, eval_chats, capsys):
    before, after = reference.full(keys["model"], chats, eval_chats)["eval/avg_loss"]
    for arguments, expected in [
        ({"model": keys["model"], "eval_file": eval_chats}, before),
        ({"run": trained.path}, after),
    ]:
        assert evaluate.main(tiny.arguments(arguments)) == 0
        assert json.loads(capsys.readouterr().out)["eval/avg_loss"] == pytest.approx(expected, rel=1e-4)


def test_the_demo_needs_only_a_model_and_says_where_the_results_are(model_folder, tmp_path, capsys):
    with contextlib.chdir(tmp_path):
        assert train.main([f"model={model_folder('llama')}", "steps=2"]) == 0
    output = capsys.readouterr()
    assert "this is the demo set" in output.err and "step 2/2: loss" in output.err and "\r" not in output.err
    assert output.out.splitlines()[-1] == f"Results are in {next(tmp_path.glob('runs/llama*'))}"


def test_saving_and_restoring_log_no_warning_and_keep_no_more_than_asked(finetune, trained, caplog):
    assert saved(finetune(steps=5, checkpoint_period=1, eval_interval=-1, run_name="no-eval")) == [4, 5]
    trained.evaluate()
    assert not [record.getMessage() for record in caplog.records if "metric" in record.getMessage().lower()]
