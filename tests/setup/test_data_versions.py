"""A command whose data has been edited since its run."""

import shutil
from pathlib import Path

import pytest

import sft
from sft.data import cache
from sft.setup.settings import for_training
from tests import tiny
from tests.setup.test_resume import edit_json, files


@pytest.fixture
def command(keys, trained, tmp_path):
    """The keys of a finished run under its default name, with data files of its own."""
    keys |= {"run_name": None, "per_device_batch_size": 4, "enable_checkpointing": True}
    for key in ("train_file", "eval_file"):
        shared, keys[key] = keys[key], shutil.copy(keys[key], tmp_path)
        edit(trained.path / "config.yml", str(shared), keys[key])
    trained.path.rename(trained.path.with_name(for_training(keys).config.run_name))
    return keys


@pytest.fixture
def chosen(command, monkeypatch):
    """The end of the name of the folder that the command would train in, or None if its run is finished."""

    def choose(**changes):
        names = []
        monkeypatch.setattr("sft.jobs.train._run_attempt", lambda _, folder, *rest: names.append(folder.path.name))
        monkeypatch.setattr("sft.api.training.Run", str)
        sft.finetune(**command | changes)
        return names[0].removeprefix(for_training(command).config.run_name) if names else None

    return choose


def edit(path, old="cat", new="dog"):
    content = Path(path).read_bytes()
    assert old.encode() in content
    Path(path).write_bytes(content.replace(old.encode(), new.encode(), 1))


def test_a_fixed_row_starts_a_new_run_and_each_version_finds_its_own_again(command, chats, logs):
    (first,) = sft.list_runs(command["base_output_directory"])
    before = files(first.path)
    edit(command["train_file"])
    second = sft.finetune(**command)
    assert second.path.name == f"{first.path.name}-2" and "The data has changed since" in logs.text
    assert tiny.column(second, "learning/loss") != tiny.column(first, "learning/loss") and files(first.path) == before
    assert len({row["keys"]["train_data"] for row in sft.list_runs(command["base_output_directory"]).rows}) == 2

    fixed = shutil.copy(command["train_file"], command["base_output_directory"] / "fixed.jsonl")
    for version, run in [(fixed, second), (chats, first)]:
        shutil.copy(version, command["train_file"])
        logs.clear()
        assert sft.finetune(**command).path == run.path and "already finished" in logs.text
    shutil.rmtree(first.path)
    shutil.copy(fixed, command["train_file"])
    assert sft.finetune(**command).path == second.path and not first.path.exists()


def test_a_file_that_is_only_saved_again_is_the_same_data(command, chosen):
    edit(command["train_file"], "\n", "\r\n")
    assert chosen() is None


def test_other_eval_data_starts_a_new_run_only_once_the_run_is_complete(command, chosen):
    edit(command["eval_file"])
    assert chosen() == "-2"
    (run,) = command["base_output_directory"].glob("*/summary.json")
    edit_json(run, status="interrupted")
    assert chosen() == ""


def test_an_edit_is_noticed_after_an_upgrade_and_a_run_that_never_began_is_not_skipped(command, chosen, monkeypatch):
    monkeypatch.setattr(cache, "code_digest", lambda: "a later release")
    edit(command["train_file"])
    assert chosen() == chosen() == "-2"


def test_under_a_given_name_other_data_is_still_refused(command):
    edit(command["train_file"])
    with pytest.raises(sft.UserError, match="holds a different run"):
        sft.finetune(**command | {"run_name": for_training(command).config.run_name})
