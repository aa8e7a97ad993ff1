"""The report, read back with Python's HTML parser, and its answers checked against transformers."""

import html.parser
import json
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sft
from sft import report
from sft.inference import engine
from sft.inference.drift import GENERAL_PROMPTS, GeneralPrompts
from sft.rendering.tokenizer import load_renderer
from sft.reporting import charts
from sft.setup.weights import load_base
from tests import reference, tiny

HOSTILE = "<script>&</pre>"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def keys(keys):
    return keys | {"report_prompts": 3, "enable_checkpointing": True}


def transformers_answer(folder, messages, limit):
    tokenizer = tiny.make_tokenizer()
    ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    output = reference.load(folder).generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :])


def as_shown(folder, messages):
    answer = transformers_answer(folder, messages, 12)
    return answer.removesuffix("<|end|>") if answer.endswith("<|end|>") else answer + "…"


@torch.no_grad()
def pytorch_drift(base, tuned, limit):
    """The mean over all tokens, and each general prompt's."""
    tokenizer, base, tuned, divergences = tiny.make_tokenizer(), reference.load(base), reference.load(tuned), {}
    for text in GENERAL_PROMPTS:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        answer = reference.greedy(base, ids, limit, {2})
        inputs = torch.tensor([ids + answer[: limit - 1]])
        p, q = (model(input_ids=inputs).logits[0, len(ids) - 1 :].log_softmax(-1) for model in (base, tuned))
        divergences[text] = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    return torch.cat([*divergences.values()]).mean().item(), {text: x.mean().item() for text, x in divergences.items()}


@pytest.mark.parametrize("lora", [False, True])
def test_before_and_after_are_what_transformers_answers_with_the_base_and_the_export(finetune, keys, tmp_path, lora):
    rows = tiny.conversations(3, seed=2)
    run = finetune(eval_file=rows, lora=lora, report_max_new_tokens=12, learning_rate=0.03)
    run.export(tmp_path / "tuned")
    assert len(run.answers["examples"]) == 3
    for row, example in zip(rows, run.answers["examples"], strict=True):
        assert example["reference"] == row["messages"][-1]["content"]
        for side, folder in [("before", keys["model"]), ("after", tmp_path / "tuned")]:
            answer = example[side]["text"] + "<|end|>" * example[side]["stopped_by_itself"]
            assert answer == transformers_answer(folder, row["messages"][:-1], 12)
    assert any(example["before"] != example["after"] for example in run.answers["examples"])

    drift, of_each = pytorch_drift(keys["model"], tmp_path / "tuned", 12)
    general = run.answers["forgetting"]["examples"]
    assert run.summary["drift"] == pytest.approx(drift, rel=1e-3)
    assert {x["prompt"]: x["drift"] for x in general} == pytest.approx(of_each, rel=1e-3)
    assert general[0]["prompt"] == max(of_each, key=of_each.get)
    assert general[0]["after"] == as_shown(tmp_path / "tuned", [{"role": "user", "content": general[0]["prompt"]}])

    suspect = run.answers["suspects"]["rows"][0]
    *asked, reply = json.loads(keys["train_file"].read_text().splitlines()[suspect["line"] - 1])["messages"]
    assert (suspect["file"], suspect["reference"]) == (str(keys["train_file"]), reply["content"])
    assert suspect["answer"] == as_shown(tmp_path / "tuned", asked)


def test_an_untrained_adapter_has_no_drift_and_the_system_prompt_is_left_out(keys, use_devices):
    use_devices(1)
    tuned, spec = tiny.load({"model": keys["model"], "lora.enable_lora": True, "system_prompt": "the old river"})
    base, renderer = load_base(spec), load_renderer(spec.config)
    prompts = GeneralPrompts(spec, renderer)
    assert not any("river" in renderer.decode(prompt) for prompt in prompts._prompts)
    answers = {number: engine.Completion(number, [7, 8, 9], [], "length") for number in range(len(GENERAL_PROMPTS))}
    assert prompts.drift(base, tuned, answers)[0] == 0


def test_the_report_scores_a_learned_answer_stands_alone_and_escapes_text(finetune, keys, tmp_path):
    rows = [{"prompt": HOSTILE, "completion": "cat <b>"}]
    metrics = {"length": lambda answer, reference: len(answer), "broken": lambda answer, reference: 1 / 0}
    settings = {"steps": 40, "learning_rate": 0.02, "run_name": "<i>&", "metric": metrics}
    run = finetune(train_file=[*rows * 7, rows[0] | {"completion": "<img>"}], eval_file=rows, **settings)
    scores = run.answers["scores"]
    assert scores["exact_match"] == {"before": 0, "after": 1} and scores["stopped_by_itself"]["after"] == 1
    assert scores["length"]["after"] == len("cat <b>") and "broken" not in scores
    assert sum(run.summary["seconds"].values()) == pytest.approx(run.summary["wall_seconds"])

    suspects = run.answers["suspects"]
    (worst,), (conflict,) = suspects["rows"], suspects["conflicts"]
    assert [worst[key] for key in ("line", "prompt", "reference", "answer")] == [8, HOSTILE, "<img>", "cat <b>"]
    assert [(reply["text"], reply["rows"]) for reply in conflict["replies"]] == [("cat <b>", 7), ("<img>", 1)]
    assert suspects["confusions"] == [[["<img>", "cat <b>"], 1]]

    page = Page((run.path / "report.html").read_text())
    assert page.tags.count("svg") == 5 and "train_file:8" in page.text
    assert run.answers["forgetting"]["examples"][0]["prompt"] in page.text
    for part in (HOSTILE, "<i>&", "0/1 → 1/1", "ZeroDivisionError", "duplicates", "learning_rate", "checkpoints"):
        assert part in page.text
    assert "adam_b1" not in page.text
    preview = sft.preview_data(keys["model"], rows)
    assert preview[0]["supervised"] == ["cat <b><|end|>"]
    for shown in (page, Page(run._repr_html_()), Page(preview._repr_html_())):
        assert HOSTILE in shown.text
        assert not {"script", "i", "link", "img"} & set(shown.tags) and not {"src", "href"} & shown.attributes


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_answers_that_fail_cost_nothing_else(finetune, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(engine.Engine, "step", fail)
    run = finetune()
    assert run.summary["status"] == "finished" and (run.path / "checkpoints/3").is_dir()
    assert run.answers["suspects"]["rows"] and "drift" not in run.summary
    assert repr(error) in Page((run.path / "report.html").read_text()).text


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"report_seconds": 1e-9}, "Only 0 of 3 prompts were answered within report_seconds"),
        ({"report_prompts": 0}, "report_prompts=0"),
        ({"report_max_new_tokens": 1}, "report_max_new_tokens=1"),
        ({"sft_train_on_completion_only": False}, "No eval example has a prompt"),
    ],
)
def test_answers_are_bounded_and_the_report_says_so(finetune, changes, note):
    run = finetune(enable_checkpointing=False, **changes)
    assert not run.answers.get("examples") and note in (run.path / "report.html").read_text()


def test_runs_of_an_earlier_release_show_side_by_side_without_jax(tmp_path, capsys):
    runs = shutil.copytree(tiny.ROOT / "tests/storage/releases/1a207fc", tmp_path / "runs")
    arguments = [str(runs / "full"), str(runs / "lora"), f"output={tmp_path / 'both.html'}"]
    code = f"import sys, sft.report; assert sft.report.main({arguments}) == 0 and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT, check=True)
    page = Page((tmp_path / "both.html").read_text())
    assert page.tags.count("polyline") == 10 and "lora.enable_lora" in page.text

    assert report.main([str(runs / "full")]) == 0 and (runs / "full/report.html").is_file()
    for wrong, message in [([], "one or more run folders"), (["nowhere"], "not a run folder")]:
        assert report.main(wrong) == 2 and message in capsys.readouterr().err
    assert report.main([str(runs / "full"), f"output={runs / 'full/config.yml'}"]) == 2


@given(st.lists(st.floats(0, 2.0**60, width=32), min_size=1, max_size=20), st.integers(1, 100), st.booleans())
def test_a_curve_stays_inside_its_axes_and_keeps_its_extremes(values, repeats, may_be_logarithmic):
    lines = [{"step": step, "y": value} for step, value in enumerate(values * repeats)]
    chart = charts.chart("", [(lines, "y")], may_be_logarithmic)
    (curve,), short = chart.curves, charts.chart("", [(lines[: len(values)], "y")], may_be_logarithmic).curves[0]
    assert len(curve.points) <= charts.MOST_POINTS and 2 <= len(chart.y_ticks) <= 8
    for x, y in curve.points + curve.band:
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP - 0.1 <= y <= charts.BOTTOM + 0.1
    assert min(y for _, y in curve.points + curve.band) == min(y for _, y in short.points)
