"""Whole runs with `streaming=true`."""

import time

import pytest

import sft
from sft.data.streaming import pipeline, sample
from sft.storage.run_folder import RunFolder
from tests import tiny
from tests.sharding.test_hosts import endings, two_hosts
from tests.tiny import learning


def test_a_bad_row_saves_the_run_and_the_mended_file_gives_the_losses_of_a_run_that_does_not_stream(
    finetune, trained_once, keys, tmp_path, monkeypatch, logs
):
    monkeypatch.setattr(sample, "SAMPLE_RECORDS", 4)
    monkeypatch.setattr(pipeline, "ROWS_PER_CHUNK", 1)
    lines, path = keys["train_file"].read_text().splitlines(), tmp_path / "chats.jsonl"
    path.write_text("\n".join([*lines[:9], "{", *lines[10:]]))
    settings = {"streaming": True, "train_file": path, "enable_checkpointing": True, "run_name": None}
    with pytest.raises(sft.UserError, match=r"(?s)chats\.jsonl:10: not valid JSON.*the checkpoint of step 2"):
        finetune(**settings)
    path.write_text("\n".join(lines))
    run = finetune(**settings, skip_bad_rows=True)
    assert "Resuming from step 2" in logs.text and "its size is different" in logs.text
    assert tiny.column(run, "learning/loss") == tiny.column(trained_once, "learning/loss")
    assert "stream: 12 rows were read." in (run.path / "data.txt").read_text()
    assert run.evaluate()["eval/avg_loss"] == pytest.approx(trained_once.metrics[-1]["eval/avg_loss"])
    with pytest.raises(sft.UserError, match="streaming: True -> False"):
        finetune(**settings | {"streaming": False, "run_name": run.path.name})


@pytest.mark.exhaustive
def test_an_example_longer_than_any_in_the_sample_is_not_cut(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_RECORDS", 4)
    monkeypatch.setattr(pipeline, "ROWS_PER_CHUNK", 1)
    rows = [{"input_ids": [5 + index % 9 for index in range(length)]} for length in [9] * 6 + [1500, 9]]
    settings = {"train_file": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "max_target_length": "auto", "steps": 2}
    streamed = finetune(**settings, streaming=True, eval_interval=-1)
    assert tiny.column(streamed, "perf/tokens") == [36, 1527]
    assert learning(streamed) == learning(finetune(**settings, run_name="whole", eval_interval=-1))


@pytest.mark.exhaustive
def test_two_processes_that_are_killed_repeat_an_unbroken_run_and_both_stop_at_a_bad_row(keys, tmp_path):
    rows = tiny.conversations(2600, seed=3)
    shares = {str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)): share for name, share in [("a", 3), ("b", 1)]}
    keys |= {"streaming": True, "train_file": shares, "packing": True, "enable_data_shuffling": True, "steps": 60}
    keys |= {"per_device_batch_size": 8, "enable_checkpointing": True, "checkpoint_period": 7, "eval_interval": -1}

    def run(**changes):
        with two_hosts(keys | changes) as processes:
            return [(code, log) for _, log, code in endings(processes)]

    folder = RunFolder(tmp_path / "runs/run")
    with two_hosts(keys) as processes:
        while len(folder.metrics()) < 38:
            assert processes[0].poll() is None, processes[0].stderr.read()
            time.sleep(0.01)
    for ended in run(), run(run_name="whole"):
        assert [code for code, _ in ended] == [0, 0], ended
    assert learning(sft.open_run(folder.path)) == learning(sft.open_run(tmp_path / "runs/whole"))

    bad = tiny.write_jsonl(tmp_path / "bad.jsonl", [*rows[:2500], {"messages": 1}])
    for code, log in run(train_file=bad, enable_data_shuffling=False, run_name="bad", steps=500):
        assert code == 2 and "bad.jsonl:2501: " in log and "the checkpoint of step" in log, log
