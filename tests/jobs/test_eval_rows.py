"""Each eval row's result, and eval sets with keys of their own."""

import csv
import json

import pytest

import sft
from sft import evaluate
from sft.config import load_config
from sft.data.prepare import prepare_data
from tests import reference, tiny


def lengths(answer, reference, row):
    return None if row["Kind"] == "skip" else {"reference": len(reference), row["Kind"]: answer != reference}


def test_each_rows_loss_is_pytorchs_for_the_training_file_too(trained, keys, chats, tmp_path, capsys):
    output = tmp_path / "rows.csv"
    arguments = tiny.arguments({"run": trained.path, "eval_file": chats, "output": output})
    assert evaluate.main(arguments) == 0
    trained.export(tmp_path / "tuned")
    model, rows = reference.load(tmp_path / "tuned"), list(csv.DictReader(output.open()))
    assert [(row["file"], int(row["line"])) for row in rows] == [(str(chats), line) for line in range(1, 25)]
    expected = [reference.mean_loss(model, [row]).item() for row in reference.encode(chats)]
    assert [float(row["loss"]) for row in rows] == pytest.approx(expected, rel=1e-4)

    for more, message in [([], "overwrite=true"), ([f"output={chats}", "overwrite=true"], "is the input")]:
        assert evaluate.main([*arguments, *more]) == 2 and message in capsys.readouterr().err
    with pytest.raises(sft.UserError, match="the name must end in"):
        trained.evaluate(output=tmp_path / "rows.txt")


def test_a_set_with_its_own_keys_stays_out_of_the_headline(finetune, eval_chats, tmp_path):
    (task := tmp_path / "task.csv").write_text("prompt,completion,Kind\ncat,the dog,wrong\nwhy,a,skip\nold,a,other\n")
    calls = []

    def counted(answer, reference, row):
        calls.append(row)
        return lengths(answer, reference, row)

    sets = {"general": {"eval_metrics": "chrf", "system_prompt": ""}}
    own = {"eval_file": {"general": eval_chats, "task": task}, "eval_sets": sets, "system_prompt": "the river"}
    own |= {"eval_metrics": {"mine": counted}, "best_metric": "mine.other", "eval_max_new_tokens": 2}
    run = finetune(steps=1, enable_checkpointing=True, **own)
    first = run.metrics[0]
    scores = {key[5:] for key in first if "mine" in key or "chrf" in key}
    of_task = {"mine.reference", "mine.wrong", "mine.other"}
    assert scores == {"general/chrf", *of_task, *(f"task/{name}" for name in of_task)}
    assert first["eval/mine.reference"] == 4 and first["eval/avg_loss"] == first["eval/task/avg_loss"]
    plain = reference.mean_loss(reference.load(run._stored.settings["model"]), reference.encode(eval_chats))
    assert first["eval/general/avg_loss"] == pytest.approx(plain.item(), rel=1e-4)
    assert run._stored.settings["greater_is_better"] is False
    assert calls.count({"prompt": "why", "completion": "a", "Kind": "skip"}) == 2 + 2, "two probes, and two evals"

    found = run.evaluate(eval_metrics=[lengths, "exact_match"], output=tmp_path / "rows.jsonl")
    *general, wrong, skipped, _ = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert found["eval/general/chrf"] == run.metrics[-1]["eval/general/chrf"]
    assert [row["chrf"] is not None and row["exact_match"] is None for row in general] == [True] * 7
    assert (wrong["set"], wrong["line"], wrong["reference"], wrong["lengths.reference"]) == ("task", 2, "the dog", 7)
    assert wrong["exact_match"] == sft.score("exact_match", wrong["answer"], wrong["reference"])
    assert skipped["lengths.reference"] is None and skipped["loss"] > 0
    with pytest.raises(sft.UserError, match=r"not measured.*mine\.reference, mine\.wrong, mine\.other"):
        finetune(**own | {"best_metric": "mine", "run_name": "other"})


def test_sets_have_their_own_system_prompts_and_columns_and_the_first_is_the_headline(model_folder, tmp_path):
    (tmp_path / "system.txt").write_text("the old stone\n")
    (tmp_path / "a.csv").write_text("left,right\ncat,dog\n")
    tiny.write_jsonl(tmp_path / "b.jsonl", tiny.conversations(1, seed=1))
    files = {"train_file": tmp_path / "a.csv", "eval_file": [tmp_path / "a.csv", tmp_path / "b.jsonl"]}
    sets = f"{{b: {{system_prompt_file: {tmp_path}/system.txt, eval_data_columns: []}}, a: {{eval_metrics: []}}}}"
    keys = {"model": model_folder("llama"), "system_prompt": "green", "train_data_columns": "left,right"}
    data = prepare_data(load_config(keys | files | {"eval_sets": sets}), {})
    first, second = (data.renderer.decode(data.eval.examples[number][0]) for number in range(2))
    assert "system\ngreen<" in first and "system\nthe old stone<" in second and data.eval.apart == {"b"}
    assert data.renderer.system_prompt == "green"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_sets": "chrf"}, "give each set's name and its keys"),
        ({"eval_sets": "{a: {steps: 1}}"}, "a cannot have its own steps"),
        ({"eval_sets": "{c: {}}"}, "no set called c. Its sets are a, b"),
        ({"eval_sets": "{a: {}}", "eval_file": None, "eval_holdout_fraction": 0.5}, "names sets of eval_file"),
    ],
)
def test_a_mistake_in_eval_sets_is_named(read, chats, keys, message):
    with pytest.raises(sft.UserError, match=message):
        read(**{"train_file": chats, "eval_file": {"a": chats, "b": chats}} | keys)
