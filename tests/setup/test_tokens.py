"""A job's lengths and held-out rows: what memory allows, and what a run keeps."""

import json
import random
import shutil

import jax
import pytest

import sft
from sft.config.objects import Objects
from sft.errors import UserError
from sft.models.kernels.attention import Kernel
from sft.setup import kernel_choice, tuning
from sft.setup.remat_choice import remat_policy_at
from sft.setup.resolve import resolve, with_longest_rows
from sft.setup.settings import for_inference, for_training
from sft.setup.tokens import read_data
from sft.storage.stored import StoredRun
from sft.training import steps
from tests import reference, tiny


def long_chat(exchanges, words):
    turns = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "the" + " cat" * words}]
    return {"messages": turns * exchanges}


def routing(model_folder, folder, tickets):
    """The keys of short tickets under a long system prompt."""
    rng = random.Random(0)
    rows = [{"prompt": " ".join(rng.choices(tiny.WORDS, k=30)), "completion": "cat"} for _ in range(tickets)]
    file = tiny.write_jsonl(folder / "a.jsonl", rows)
    return {"model": model_folder("llama"), "train_file": file, "system_prompt": " cat" * 600}


def eval_data(folder, **keys):
    """What `sft evaluate` would score."""
    run = StoredRun.open(folder)
    spec = resolve(for_inference(run, None, keys)[0], jax.devices(), trains=False, run=run)
    return read_data(spec, Objects(), run)[1].eval


def rows_of(split):
    return split.examples.index["row"].tolist()


def test_a_run_with_two_lengths_matches_the_reference(finetune, keys, tmp_path, monkeypatch):
    monkeypatch.setattr("sft.config.schema.AUTO_ROW_LENGTH", 128)
    monkeypatch.setattr(steps, "RECYCLED_SIZE", 256)
    rows = tiny.conversations(11, seed=1)
    train = tiny.write_jsonl(tmp_path / "a.jsonl", [*rows[:5], long_chat(1, 300), *rows[5:]])
    held = tiny.write_jsonl(tmp_path / "b.jsonl", [*rows[:4], long_chat(1, 150)])
    run = finetune(train_file=train, eval_file=held, max_target_length="auto")
    reference.assert_matches(run, reference.full(keys["model"], train, held))
    manifest = StoredRun.open(run.path).manifest
    assert (manifest.lengths.row, manifest.training.max_target_length) == (128, 512)


def test_memory_bounds_the_longest_row(model_folder, tmp_path, use_devices):
    use_devices(1)

    def read(row, **keys):
        file = tiny.write_jsonl(tmp_path / "a.jsonl", [*tiny.conversations(20, seed=1), row])
        settings = for_training({"model": model_folder("llama"), "train_file": file} | keys)
        room = resolve(settings.decide({"remat_policy": "full"}), jax.devices()).needed_memory
        return read_data(resolve(settings, jax.devices(), device_memory=1.01 * room), Objects(), None)

    spec, data = read(long_chat(5, 300))
    assert spec.longest_row == 1024 and data.train.audit.counts == {"split": 1}
    with pytest.raises(UserError, match=r"a.jsonl:21: .*the memory has room for rows of 1,024"):
        read(long_chat(1, 1500))
    assert read(long_chat(1, 1500), check_memory=False)[0].longest_row == 2048


@pytest.mark.parametrize(
    ("platform", "keys", "has_begun", "shares"),
    [
        ("tpu", {}, False, False),
        ("tpu", {"max_target_length": 256}, False, False),
        ("tpu", {"dataset_type": "synthetic", "train_file": None}, False, False),
        ("tpu", {"system_prompt": "the" + " cat" * 30}, False, True),
        ("tpu", {"share_prefixes": True}, False, True),
        ("tpu", {}, True, True),
        ("gpu", {}, False, True),
    ],
)
def test_a_tpu_shares_prefixes_only_if_that_pays(
    model_folder, trained_once, tmp_path, monkeypatch, platform, keys, has_begun, shares
):
    monkeypatch.setattr(kernel_choice, "choose_kernel", lambda *_: Kernel(platform, True))
    rows = [long_chat(1, 90 + number) for number in range(8)]
    for word, row in zip(tiny.WORDS, rows, strict=False):
        row["messages"][0]["content"] = word
    keys = {"model": model_folder("llama"), "train_file": tiny.write_jsonl(tmp_path / "a.jsonl", rows)} | keys
    run = StoredRun.open(trained_once.path) if has_begun else None
    spec, data = read_data(resolve(for_training(keys), jax.devices()[:1]), Objects(), run)
    assert spec.train_shape.shares == data.train.packing.shares == shares
    assert shares or spec.settings.origins["share_prefixes"] == "automatic"  # Which a resumed run keeps.


@pytest.mark.parametrize(
    ("keys", "devices", "tickets", "row"),
    [
        ({}, 1, 1400, 1280),
        ({}, 1, 400, 1024),
        ({}, 2, 1400, 1024),
        ({"lora.enable_lora": True}, 1, 1400, 1024),
        ({"per_device_batch_size": 2}, 1, 1400, 1024),
        ({"gradient_accumulation_steps": 4}, 1, 1400, 1024),
        ({"max_target_length": 1024}, 1, 1400, 1024),
        ({"system_prompt": " cat" * 400}, 1, 1400, 1024),
    ],
)
def test_rows_are_lengthened_for_a_long_prefix_while_enough_updates_are_left(
    model_folder, tmp_path, keys, devices, tickets, row
):
    settings = for_training(routing(model_folder, tmp_path, tickets) | keys)
    spec, data = read_data(resolve(settings, jax.devices()[:devices]), Objects(), None)
    assert spec.train_shape.length == data.limits.row == data.train.packing.capacity == row
    assert data.has_long_rows == (row > 1024)


def test_preview_shows_the_lengthened_rows_and_scarce_memory_keeps_the_usual_ones(model_folder, tmp_path):
    keys = routing(model_folder, tmp_path, 1400)
    assert "rows of 1280" in sft.preview_data(**keys).text()
    settings, devices = for_training(keys | {"remat_policy": "minimal"}), jax.devices()[:1]
    spec = resolve(settings, devices, device_memory=1.05 * resolve(settings, devices).needed_memory)
    assert read_data(spec, Objects(), None)[1].limits.row == 1024


def test_lengthened_rows_do_not_cost_a_further_epoch(model_folder):
    config = for_training({"model": model_folder("llama"), "train_file": "a"}).config
    epochs = [tuning.choose(config, ["num_epoch"], 576, 58, 0, is_long)["num_epoch"] for is_long in (False, True)]
    assert epochs == [3, 2]


def test_only_the_long_batches_recompute_more(model_folder, use_devices):
    use_devices(1)
    settings = for_training({"model": model_folder("llama"), "train_file": "a.jsonl"})
    room = 1.5 * resolve(settings, jax.devices()).needed_memory
    spec = with_longest_rows(resolve(settings, jax.devices(), device_memory=room), 4096, 1024)
    assert [remat_policy_at(spec, length) for length in (1024, 4096)] == ["minimal", "full"]


def test_a_run_keeps_its_rows_and_its_split(finetune, chats, tmp_path, monkeypatch, logs):
    file = shutil.copy(chats, tmp_path / "a.jsonl")
    keys = {"train_file": file, "eval_file": None, "eval_holdout_fraction": 0.25, "max_target_length": "auto"}
    with monkeypatch.context() as patch:
        patch.setattr("sft.config.schema.AUTO_ROW_LENGTH", 128)
        run = finetune(steps=1, enable_checkpointing=True, **keys)
    held = rows_of(eval_data(run.path))
    monkeypatch.setattr("sft.data.holdout.choose_records", None)
    finetune(steps=1, enable_checkpointing=True, **keys)
    assert "already finished" in logs.text
    assert rows_of(eval_data(run.path, system_prompt="why", sft_train_on_completion_only=False)) == held
    with pytest.raises(UserError, match="would score rows that were trained on"):
        eval_data(run.path, eval_holdout_fraction=0.5)
    other = eval_data(run.path, eval_file=tiny.write_jsonl(tmp_path / "long.jsonl", [long_chat(1, 1500)]))
    assert other.examples.index["supervised"].tolist() == [1502]

    rows = list(map(json.loads, chats.read_text().splitlines()))
    tiny.write_jsonl(file, [*tiny.conversations(10, seed=9), *rows[: held[-1] - 1]])
    assert rows_of(eval_data(run.path)) == [row + 10 for row in held[:-1]]
    assert f"changed since the run. Only the rows that it held out are scored: {len(held) - 1} of" in logs.text
    tiny.write_jsonl(file, tiny.conversations(10, seed=9))
    with pytest.raises(UserError, match="none of the rows that it held out"):
        eval_data(run.path)


def test_a_run_of_format_1_keeps_its_split(tmp_path, use_devices):
    use_devices(1)
    shutil.unpack_archive(tiny.ROOT / "tests/storage/releases/df9522b.tar.xz", tmp_path, filter="data")
    folder, file = tmp_path / "runs/lora", tmp_path / "chats.jsonl"
    own = eval_data(folder)
    assert StoredRun.open(folder).manifest.eval_data.startswith(own.examples.fingerprint)
    assert rows_of(eval_data(folder, system_prompt="why", max_target_length="auto")) == rows_of(own)
    file.write_text("".join(file.read_text().splitlines(keepends=True)[::2]))
    with pytest.raises(UserError, match="cannot be told from those that it trained on"):
        eval_data(folder)
