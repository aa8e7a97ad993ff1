"""Which run a command means, and what it may change. Most of these are decided before any step is compiled."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import yaml

import sft
from sft import train
from sft.data import cache
from sft.data.sequences import ConversationEncoder
from sft.models.kernels import blas
from sft.setup import resolve
from sft.setup.stages import find_checkpoint
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun, read_settings_file
from tests import tiny


@pytest.fixture
def keys(keys):
    return keys | {"enable_checkpointing": True}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_manifest_records_what_the_run_used(trained_once, chats):
    manifest = StoredRun.open(trained_once.path).manifest
    assert (manifest.version, manifest.given["steps"], manifest.data.columns) == (
        sft.__version__,
        3,
        {"messages": "turns"},
    )
    assert "adam_b1" not in manifest.given and manifest.automatic["dtype"] == "float32"
    assert (trained_once.path / manifest.paths[str(chats)]).samefile(chats)


def test_a_run_that_began_with_exact_matmuls_keeps_them_on_a_cpu_that_could_round(finetune, trained, monkeypatch):
    monkeypatch.setattr(blas, "has_bfloat16", lambda: True)
    monkeypatch.setattr(resolve, "NARROWEST_TO_ROUND", 0)
    stored = yaml.safe_load((trained.path / "config.yml").read_text())
    del stored["cpu_matmul_dtype"]
    (trained.path / "config.yml").write_text(yaml.safe_dump(stored))
    runs = finetune(steps=4), finetune(steps=1, run_name="new")
    assert [StoredRun.open(run.path).settings["cpu_matmul_dtype"] for run in runs] == ["float32", "bfloat16"]


def test_a_finished_run_says_so_and_a_live_one_keeps_others_out(finetune, trained, logs):
    before = files(trained.path)
    finetune()
    assert "already finished" in logs.text
    with RunFolder(trained.path).locked(), pytest.raises(sft.UserError, match="in use by a live run"):
        finetune()
    assert files(trained.path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_file": tiny.conversations(7, seed=2)}, "train data: 24 examples.* -> 7 examples"),
        ({"chat_template_kwargs": {"loud": True}}, "chat template"),
        ({"lora.enable_lora": True}, "lora.enable_lora: False -> True"),
        ({"per_device_batch_size": 2}, "rows in an update.*4 -> 2"),
        ({"data_shuffle_seed": 5, "steps": 9}, "data_shuffle_seed: 0 -> 5"),
        ({"opt_type": "sgd", "steps": 9}, "optimizer: adamw -> sgd"),
        ({"learning_rate": 0.5}, "already run 3 steps.*\n.*learning_rate: 0.003 -> 0.5"),
        ({"steps": 2}, "already run 3 steps"),
    ],
)
def test_another_run_is_kept_out_of_the_folder(finetune, trained, changes, message):
    before = files(trained.path)
    with pytest.raises(sft.UserError, match=message):
        finetune(**changes)
    assert files(trained.path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act: silu -> gelu"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling: None -> "),
        ({"transformers_version": "9", "use_cache": False, "initializer_range": 0.5}, None),
    ],
)
def test_a_base_is_told_by_the_model_that_its_config_describes(finetune, trained, keys, tmp_path, change, message):
    edit_json((other := shutil.copytree(keys["model"], tmp_path / "other")) / "config.json", **change)
    if message is None:
        assert finetune(model=other).metrics == trained.metrics
        return
    for use in (lambda: finetune(model=other), lambda: sft.load(trained, model=other)):
        with pytest.raises(sft.UserError, match=message):
            use()


def test_a_base_is_told_by_every_weight(finetune, tmp_path):
    base = tiny.save_model("llama", tmp_path / "base", vocab_size=9000)
    run = finetune(model=base, lora=True, steps=1, eval_interval=-1)
    name = "model.embed_tokens.weight"
    shard = base / json.loads((base / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: x.clone() for key, x in safetensors.torch.load_file(shard).items()}
    tensors[name][4500, 7] += torch.tensor(0.5)
    safetensors.torch.save_file(tensors, shard)
    with pytest.raises(sft.UserError, match="base model weights"):
        sft.load(run)


def test_a_run_goes_on_under_later_rules_but_not_on_other_files(finetune, trained, keys, tmp_path, monkeypatch, logs):
    encode = ConversationEncoder.encode
    monkeypatch.setattr(
        ConversationEncoder, "encode", lambda self, texts: encode(self, [x.replace("cat", "dog") for x in texts])
    )
    with pytest.raises(sft.UserError, match="holds a different run"):
        finetune(steps=4)
    monkeypatch.setattr(cache, "code_digest", lambda: "a later release")
    edited = tiny.write_jsonl(tmp_path / keys["train_file"].name, tiny.conversations(24, seed=5))
    with pytest.raises(sft.UserError, match="holds a different run"):
        finetune(steps=4, train_file=edited)
    assert len(tiny.column(finetune(steps=4), "learning/loss")) == 4
    assert "under today's rules" in logs.text and "Resuming from step 3" in logs.text


def test_a_new_default_name_names_the_run_that_it_could_continue(finetune, trained, keys, monkeypatch, logs):
    near = trained.path.rename(trained.path.with_name(f"{keys['model'].name}-chats-abcdef"))
    monkeypatch.setattr("sft.jobs.train._run_attempt", lambda *arguments: None)
    monkeypatch.setattr("sft.api.training.Run", str)
    finetune(run_name=None, steps=4)
    assert f"add run_name={near.name}" in logs.text and "steps: 3 -> 4" in logs.text


def test_a_config_file_means_the_folder_that_it_lies_in(trained, tmp_path):
    before, copy = files(trained.path), shutil.copytree(trained.path, tmp_path / "copy")
    assert train.main([str(copy / "config.yml"), "steps=4"]) == 0
    assert sft.open_run(copy).metrics[-1]["step"] == 4 and files(trained.path) == before

    # Taken out of its run, it names no run, unless it is edited to.
    loose = shutil.copy(copy / "config.yml", tmp_path / "mine.yml")
    assert "run_name" not in read_settings_file(str(loose))
    loose.write_text(yaml.safe_dump(yaml.safe_load(loose.read_text()) | {"run_name": "second"}))
    assert read_settings_file(str(loose))["run_name"] == "second"


def test_a_missing_last_checkpoint_and_a_moved_base_are_named(trained, keys, model_folder, tmp_path, logs):
    shutil.rmtree(trained.path / "checkpoints/3")
    config = trained.path / "config.yml"
    config.write_text(config.read_text().replace(str(keys["model"]), str(tmp_path / "gone")))
    with pytest.raises(sft.UserError, match="Say where it is now with model="):
        sft.load(trained)
    assert repr(sft.load(trained, model=keys["model"])).endswith("step=2)")
    assert "step 3 is missing; using step 2" in logs.text
    with pytest.raises(sft.UserError, match="is not the base that"):
        sft.load(trained, model=model_folder("mistral"))


@pytest.mark.parametrize(
    ("status", "settings", "asked", "step"),
    [
        ("finished", {}, None, 3),
        ("finished", {}, "best", 2),
        ("stopped_early", {}, None, 2),
        ("stopped_early", {}, "last", 3),
        ("finished", {"best_metric": "exact_match"}, None, 1),
        ("finished", {"best_metric": "errors", "eval_metrics": ["a.py:errors"], "greater_is_better": False}, None, 2),
        ("finished", {"best_metric": "errors", "eval_metrics": ["a.py:errors"], "greater_is_better": True}, None, 1),
    ],
)
def test_which_checkpoint_a_command_takes(trained, logs, status, settings, asked, step):
    values = {1: (3.0, 0.9), 2: (1.0, 0.1), 3: (2.0, 0.5)}
    lines = [{"step": n, "eval/avg_loss": a, "eval/exact_match": b, "eval/errors": b} for n, (a, b) in values.items()]
    tiny.write_jsonl(trained.path / "metrics.jsonl", lines)
    edit_json(trained.path / "summary.json", status=status)
    run = StoredRun.open(trained.path)
    run.settings.update(settings)
    assert find_checkpoint(run, asked).step == step
    assert (f"Using step {step}, the best by" in logs.text) == (asked is None and step != 3)
