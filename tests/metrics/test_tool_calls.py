"""`tool_calls`: the verdict on one turn, the turns that are asked, and a run that learns to call."""

import json

import pytest

import sft
from sft.errors import UserError
from sft.inference.questions import QuestionReader
from sft.metrics.answers import Answer
from sft.metrics.best import Ranking
from sft.metrics.scores import find_scores, measure
from sft.metrics.tool_calls import Verdict, judge, with_json_calls
from tests import tiny
from tests.rendering.test_templates import FOLDER, renderer
from tests.reporting.test_report import Page

TOOLS = [{"name": "f", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]


def call(name="f", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


TURNS = [
    (call(a=1, b="x"), call(b="x", a=1.0), True, Verdict.RIGHT_CALL),
    ("Wait. " + call("g") + call(), call() + call("g"), True, Verdict.RIGHT_CALL),
    (call(a=True), call(a=1), True, Verdict.WRONG_ARGUMENTS),
    (call(a=1) + call(a=1), call(a=1) + call(a=2), True, Verdict.WRONG_ARGUMENTS),
    (call("g"), call(), True, Verdict.WRONG_TOOL),
    (call() + call(), call(), True, Verdict.WRONG_TOOL),
    (call()[:-14], call(), True, Verdict.MISSING),
    (call(), call(), False, Verdict.UNFINISHED),
    ("Well, so", "No.", False, Verdict.RIGHTLY_NONE),
    ("<think>Hm</think>", "No.", False, Verdict.UNFINISHED),
    (call(), "No.", True, Verdict.UNWANTED),
    (call()[:-14], "No.", False, Verdict.UNWANTED),
]


def test_each_turn_gets_its_verdict_and_the_parts_count_them():
    answers = [Answer(a, b, stopped, (with_json_calls(a), with_json_calls(b))) for a, b, stopped, _ in TURNS]
    assert list(map(judge, answers)) == [verdict for *_, verdict in TURNS]
    parts = {"": 3 / 12, "_right_tool": 5 / 8, "_right_arguments": 3 / 8, "_missing": 1 / 8, "_unwanted": 2 / 4}
    assert measure(find_scores(["tool_calls"], {}), answers) == {f"tool_calls{k}": x for k, x in parts.items()}
    lines = [{"step": step, "eval/tool_calls_missing": step} for step in (0, 1)]
    assert Ranking("tool_calls_missing").best_step(lines) == 0


def test_score_takes_a_message_in_openais_form():
    message = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}]}
    assert [sft.score("tool_calls", message, x) for x in (call(a=1), call(a=2), "No.")] == [1, 0, 0]


def said(role, content, **keys):
    return {"role": role, "content": content} | keys


def using_a_tool(thing):
    calling = said("assistant", "", tool_calls=[{"name": "f", "arguments": {"a": thing}}])
    turns = [said("user", "why"), said("assistant", "so"), said("user", thing), calling, said("tool", "old")]
    return {"messages": [*turns, said("assistant", "the old one")], "tools": TOOLS}


PLAIN = {"messages": [said("user", "a"), said("assistant", "first"), said("user", "b"), said("assistant", "last")]}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_2", "gptoss"])
def test_every_turn_with_tools_is_asked_as_serving_asks_it_and_read_without_markup(read, tmp_path, name):
    chat_format = renderer(name)
    chat_format.tokenizer.save_pretrained(tmp_path / "tokenizer")
    keys = {"tokenizer_path": tmp_path / "tokenizer", "chat_template_path": FOLDER / f"{name}.jinja"}
    data = read("given", objects={"train_file": [using_a_tool("cat"), PLAIN]}, max_target_length=4096, **keys)
    examples = data.train.examples
    reader = QuestionReader(data.train, data.renderer, data.renderer.stop_ids())
    questions = reader.questions(range(len(examples)), for_text=True, for_calls=True)
    found = {str(x.expected): (x.counts_for_text, x.counts_for_calls) for x in questions}
    expected = {"so": (False, True), 'f({"a": "cat"})': (False, True), "the old one": (True, True)}
    assert found == expected | {"last": (True, False)} and len(questions) == 4 and reader.finds_calls()
    (calling,), (first,) = ([x for x in questions if str(x.expected)[:2] == start] for start in ("f(", "so"))
    tools = [{"type": "function", "function": TOOLS[0]}]
    assert calling.prompt == data.renderer.prompt_ids(using_a_tool("cat")["messages"][:3], tools)
    assert judge(reader.answer(calling, calling.reference)) == Verdict.RIGHT_CALL
    assert judge(reader.answer(first, calling.reference[:-6], stopped=False)) == Verdict.UNWANTED
    assert reader.answer(first, first.reference).texts == ("so", "so")


def test_a_run_scores_its_calls_by_default_and_reports_them(finetune, tmp_path):
    rows = [using_a_tool("<b>"), PLAIN]
    file = tiny.write_jsonl(tmp_path / "calls.jsonl", rows)
    keys = {"train_file": file, "eval_file": file, "chat_template_path": "plain", "max_target_length": 512}
    keys |= {"per_device_batch_size": 1, "packing": True, "report_prompts": 1, "enable_checkpointing": True}
    keys |= {"steps": 120, "eval_interval": 120, "learning_rate": 0.01, "best_metric": "tool_calls_missing"}
    run = finetune(**keys)
    assert tiny.column(run, "eval/tool_calls") == [2 / 3, 1] and tiny.column(run, "eval/tool_calls_missing") == [1, 0]
    assert run.answers["scores"]["tool_calls_right_arguments"] == {"before": 0, "after": 1} and run.best_step == 120
    page = Page((run.path / "report.html").read_text())
    assert all(part in page.text for part in ("call missing", "right call", 'f({"a": "<b>"})', "0/3 → 3/3"))
    assert finetune(**keys).metrics == run.metrics
    assert "eval/tool_calls" not in run.evaluate(eval_file=[PLAIN])
    with pytest.raises(UserError, match="no whole reply in a conversation with tools"):
        run.evaluate(eval_file=[PLAIN], eval_metrics="tool_calls")
