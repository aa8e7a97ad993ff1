"""`sft runs`, and the report of a folder of runs. The runs are records alone, with nothing trained."""

import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sft
from sft import report, runs
from sft.config.load import stored_values
from sft.setup.settings import for_training
from sft.storage.manifest import Manifest
from sft.storage.run_folder import RunFolder
from sft.storage.stored import write_run
from tests import tiny


def record(parent, name, values, status="finished", manifest=None, **keys):
    """A run whose `best_metric` has these `values`, from step 0."""
    folder, found = RunFolder(parent / name), for_training({"model": "a/b", "train_file": "a.csv"} | keys)
    folder.path.mkdir(parents=True, exist_ok=True)
    write_run(folder, stored_values(found.config), Manifest(given=dict(found.given), **manifest or {}))
    metric = f"eval/{found.config.best_metric}"
    tiny.write_jsonl(folder.metrics_file, [{"step": n, "eval/avg_loss": 9.0, metric: x} for n, x in enumerate(values)])
    if status:
        folder.write_json("summary.json", {"status": status, "peak_memory_bytes": 0, "wall_seconds": 1, "seconds": {}})


def listed(parent, capsys, *more):
    assert runs.main([f"base_output_directory={parent}", *more]) == 0
    return capsys.readouterr()


def test_runs_are_listed_best_first_with_what_differs(tmp_path, capsys):
    record(tmp_path, "a-diverged", [3.0], "failed", learning_rate=1.0)
    record(tmp_path, "b-worse", [3.0, 4.0], learning_rate=0.1)
    record(tmp_path, "c-starting", [], None, learning_rate=0.1)
    record(tmp_path, "d-overfit", [3.0, 1.0, 2.5], learning_rate=0.01, jax_cache_dir="elsewhere")
    record(tmp_path, "e-damaged", [0.0])
    (tmp_path / "e-damaged/config.yml").write_text("{")
    (tmp_path / "merged").mkdir()
    (tmp_path / "notes.txt").touch()
    output = listed(tmp_path, capsys, "format=json")
    assert list(map(json.loads, output.out.splitlines())) == [
        {"name": "d-overfit", "status": "finished", "best": 1.0, "keys": {"learning_rate": 0.01}},
        {"name": "b-worse", "status": "finished", "best": 3.0, "keys": {"learning_rate": 0.1}},
        {"name": "a-diverged", "status": "failed", "best": 3.0, "keys": {"learning_rate": 1.0}},
        {"name": "c-starting", "status": "unfinished", "best": None, "keys": {"learning_rate": 0.1}},
    ]
    assert "e-damaged is left out" in output.err
    table = listed(tmp_path, capsys).out.splitlines()
    assert table[1].split() == ["d-overfit", "finished", "1", "1/2", "learning_rate=0.01"]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.floats(0, 1), min_size=1, max_size=3), min_size=3, max_size=3), st.booleans())
def test_the_best_is_first_whichever_way_the_metric_points(tmp_path, curves, is_high):
    for number, curve in enumerate(curves):
        record(tmp_path, str(number), curve, best_metric="mine", greater_is_better=is_high)
    best = sorted(map(max if is_high else min, curves), reverse=is_high)
    assert [row["best"] for row in sft.list_runs(tmp_path).rows] == best


def test_runs_are_ranked_only_among_those_of_one_metric(tmp_path):
    record(tmp_path, "a", [0.001])
    record(tmp_path, "b", [0.2], best_metric="exact_match")
    record(tmp_path, "c", [0.9], best_metric="exact_match")
    found = sft.list_runs(tmp_path)
    assert [run.path.name for run in found] == ["c", "b", "a"] and "by exact_match, then by avg_loss" in repr(found)


def test_other_data_shows_and_a_value_that_was_chosen_for_all_does_not(tmp_path):
    for name in "ab":
        manifest = {"eval_data": f"{name * 16}, eval_steps=-1", "automatic": {"eval_interval": ord(name)}}
        record(tmp_path, name, [1.0], manifest=manifest, eval_file="b.csv")
    config = tmp_path / "b/config.yml"
    config.write_text(config.read_text().replace("eval_interval: null", "eval_interval: 98"))
    found = sft.list_runs(tmp_path)
    assert [row["keys"] for row in found.rows] == [{"eval_data": "aaaaaa"}, {"eval_data": "bbbbbb"}]
    assert "not all scored on the same eval tokens" in repr(found)


def test_long_and_hostile_text_stays_text_on_one_line(tmp_path):
    for name, end in [("a\x1b[2J", "<script>"), ("b", "\x1b[31m\nred")]:
        record(tmp_path, name, [1.0], system_prompt="Answer in one word. " * 9 + end)
    table = repr(sft.list_runs(tmp_path))
    assert "\x1b" not in table and "…<script>" in table and len(table.splitlines()) == 4
    assert "<script>" not in sft.write_report(tmp_path).read_text()


def test_the_report_takes_a_parent_folder_and_neither_command_loads_jax(tmp_path):
    record(tmp_path, "first-0abc12", [2.0], learning_rate=0.1)
    record(tmp_path, "second", [1.0], learning_rate=0.2)
    code = f"import sys, sft.report, sft.runs; assert sft.report.main([{str(tmp_path)!r}]) == 0"
    code += f"; assert sft.runs.main(['base_output_directory={tmp_path}']) == 0 and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT, check=True)
    page = (tmp_path / "report.html").read_text()
    assert page.index("second") < page.index("first-0abc12")
    assert "<title>second, learning_rate=0.1:" in page  # Its keys stand for a name that is a hash.


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (runs, [], "runs holds no runs"),
        (runs, ["format=csv"], "expected table or json"),
        (runs, ["steps=3"], "steps is no key"),
        (report, ["."], "holds no runs either"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, command, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert command.main(arguments) == 2 and message in capsys.readouterr().err


def test_runs_of_an_earlier_release_are_listed():
    rows = sft.list_runs(tiny.ROOT / "tests/storage/releases/1a207fc").rows
    assert {row["name"]: row["keys"]["lora.enable_lora"] for row in rows} == {"full": False, "lora": True}
