"""`formatting_func_path`."""

import json

import pytest

import sft
from sft.data import cache
from tests import tiny

MATH_QA = "maxtext.input_pipeline.instruction_data_processing.math_qa_formatting"
CODE = """
def chat(row, ending=""):
    row["messages"] = [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": row["a"] + ending}]
    return row

def pair(row):
    return {"prompt": row["q"], "completion": row["a"]}

def nothing(row):
    pass
"""


def chats(*pairs):
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs)
    return "\n".join(json.dumps({"messages": each}) for each in turns)


def tokens(data):
    return data.train.examples.tokens.tolist()


@pytest.fixture
def code(tmp_path, monkeypatch):
    (file := tmp_path / "my_formats.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    return file


@pytest.mark.parametrize(
    ("path", "kwargs", "reply"),
    [("{}:chat", "{ending: ' then'}", "a cat then"), ("my_formats.chat", "", "a cat"), ("{}:pair", "", "a cat")],
)
def test_a_function_rewrites_each_row(path, kwargs, reply, code, read):
    keys = {"formatting_func_path": path.format(code), "formatting_func_kwargs": kwargs, "train_data_columns": "q,a"}
    assert tokens(read("rows.csv", "q,a\nwhy,a cat\n", **keys)) == tokens(read("chats.jsonl", chats(("why", reply))))


def test_maxtexts_function_for_questions_and_answers_fills_its_templates(read, tmp_path):
    templates = {"PROMPT_TEMPLATE": "why {question}", "COMPLETION_TEMPLATE": "{reasoning} then {answer}"}
    (file := tmp_path / "templates.json").write_text(json.dumps(templates | {"REASONING_ANSWER_SEPARATOR": "####"}))
    rows = [{"question": " a cat ", "answer": "a dog\n#### 7"}, {"question": "{bird}", "answer": "no mark"}]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    found = read("rows.jsonl", formatting_func_path=MATH_QA, formatting_func_kwargs=f"{{'template_path': '{file}'}}")
    assert tokens(found) == tokens(read("chats.jsonl", chats(("why a cat", "a dog then 7"), ("why {bird}", "no mark"))))


def test_the_token_cache_notices_an_edited_function(code, read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST_CACHED_BYTES", 0)
    keys = {"formatting_func_path": f"{code}:chat", "data_cache_dir": tmp_path / "cache"}
    before = tokens(read("rows.jsonl", '{"q": "why", "a": "a cat"}', **keys))
    code.write_text(CODE.replace('ending=""', 'ending=" sees"'))
    assert tokens(read("rows.jsonl", **keys)) != before and len(list((tmp_path / "cache").glob("*/index.npy"))) == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("{}", "names no function. Write file.py:function"),
        ("{}:absent", "has no function absent"),
        ("no_such_module.chat", "formatting_func_path: cannot load no_such_module"),
        ("{}:nothing", "rows.jsonl:1: .* must return a dict, not NoneType"),
        ("{}:chat", r"rows.jsonl:2: .* raised KeyError\('a'\)"),
    ],
)
def test_a_fault_is_named(path, message, code, read):
    with pytest.raises(sft.UserError, match=message):
        read("rows.jsonl", '{"q": "why", "a": "a cat"}\n{"q": "why"}', formatting_func_path=path.format(code))


@pytest.mark.exhaustive
def test_a_stream_is_formatted_too(code, finetune, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"q": "why", "a": "a cat"}] * 9)
    (plain := tmp_path / "plain.jsonl").write_text(chats(*[("why", "a cat")] * 9))
    keys = {"streaming": True, "eval_file": None}
    formatted = finetune(**keys, train_file=rows, formatting_func_path=f"{code}:chat")
    assert tiny.learning(formatted) == tiny.learning(finetune(**keys, train_file=plain, run_name="plain"))
