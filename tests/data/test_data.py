"""From files, as people save them, to tokens."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pandas as pd
import pyarrow
import pytest

from sft import preview
from sft.data import cache, generated
from sft.errors import UserError
from tests import tiny

PAIRS = [("Café, {{name}}?", "007"), ('Say "NA";\nplease', "NA"), ("Price?", "1.50")]
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
TEXTS = [f"<s><|turn|>user\n{p}<|end|>\n<|turn|>assistant\n{r}<|end|>\n" for p, r in PAIRS]
GOOD = json.dumps(ROWS[0])


def decoded(data, supervised=False, split="train"):
    examples = getattr(data, split).examples
    pairs = (examples[number] for number in range(len(examples)))
    return [data.renderer.tokenizer.decode(ids[mask] if supervised else ids) for ids, mask in pairs]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def workbook(*rows, style="General"):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.active.cell(len(rows), 2).number_format = style
    book.save(file)
    return file.getvalue()


def turns(key, role, content, roles):
    return [{key: [{role: r, content: text} for r, text in zip(roles, pair, strict=True)]} for pair in PAIRS]


FILES = {
    "messages.jsonl": lines(turns("messages", "role", "content", ["user", "assistant"])),
    "cased.jsonl": lines(turns("Messages", "Role", "CONTENT", ["User", "ASSISTANT "])),
    "sharegpt.json": json.dumps(turns("conversations", "from", "value", ["human", "gpt"]), indent=2),
    "parts.jsonl": lines(
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": p}]}], "completion": r} for p, r in PAIRS
    ),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": r, "text": "unused"} for p, r in PAIRS]),
    "question.jsonl": lines({"question": p, "answer": r} for p, r in PAIRS).replace('"1.50"', "1.50"),
    "lines.json": lines(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "windows.jsonl": "\ufeff" + lines(ROWS, "\r\n \r\n"),
    "wide.jsonl": lines(ROWS).encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(lines(ROWS).encode(), mtime=0),
    "packed.jsonl.zst": pyarrow.compress(lines(ROWS).encode(), "zstd", asbytes=True),
    "lines.txt": lines(ROWS),
    "turns.csv": table(
        [[json.dumps([{"role": "user", "content": p}]), [{"role": "assistant", "content": r}]] for p, r in PAIRS]
    ),
    "joined.jsonl": lines({"messages": None, "question": None, "answer": "", "text": None} | row for row in ROWS),
    "labels.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("id", "text", "category")),
    "swift.csv": table(header=("query", "response")),
    "plain.csv": table(),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "ansi.CSV": table().encode("cp1252"),
    "titled.csv": "My data\r\n\r\n" + table([PAIRS[0], ("", ""), *PAIRS[1:]], (" Prompt", "COMPLETION"), delimiter=";"),
    "tabs.tsv": table(delimiter="\t").encode("utf-16"),
    "cell.csv": table(
        [[json.dumps(row["messages"])] for row in turns("messages", "role", "content", ["user", "assistant"])],
        ["messages"],
    ),
    "book.xlsx": workbook(["Title"], ["Prompt", "Completion"], *PAIRS[:2], ["Price?", 1.5], style="0.00"),
    "arrow.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_the_same_data_gives_the_same_tokens(read, name):
    data = read(name, FILES[name])
    assert decoded(data) == TEXTS
    assert decoded(data, supervised=True) == [f"{reply}<|end|>" for _, reply in PAIRS]
    assert ("not UTF-8" in data.report()) == (name == "ansi.CSV")


@pytest.mark.parametrize("make", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_python_objects_are_data_too(read, make):
    assert decoded(read("given", objects={"train_file": make(ROWS)})) == TEXTS


def test_folders_globs_and_data_sets_are_read_in_name_order(read, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "README.md").write_text("About")
    for number, row in reversed(list(enumerate(ROWS))):
        tiny.write_jsonl(tmp_path / "parts" / f"train-{number}.jsonl", [row])
    assert decoded(read("parts")) == decoded(read("parts/*.jsonl")) == TEXTS
    assert "left out: README.md" in read("parts").report()
    (tmp_path / "parts" / "README.md").unlink()
    assert decoded(read(hf_path=tmp_path / "parts")) == TEXTS


def test_arrow_adds_no_null_arguments_to_tool_calls(read, tmp_path):
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "ab"]
    frame = pd.DataFrame({"messages": [[{"role": "user", "content": "Go"}, call] for call in calls]})
    template = tmp_path / "calls.jinja"
    template.write_text(
        tiny.TEMPLATE.replace("<|end|>", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|end|>")
    )
    found = decoded(read("calls.parquet", frame.to_parquet(), chat_template_path=template), supervised=True)
    assert found == [json.dumps({"name": "f", "arguments": {key: 1}}) + "<|end|>" for key in "ab"]


def test_other_columns_can_be_named(read):
    content = table(header=("Frage", "Antwort"))
    with pytest.raises(
        UserError, match=r"other.csv:1: found the columns Frage, Antwort.*train_data_columns=Frage,Antwort"
    ):
        read("other.csv", content)
    assert decoded(read("other.csv", train_data_columns="Frage,Antwort")) == TEXTS


def test_plain_text_gets_one_bos_and_a_stop(read):
    data = read("text.jsonl", lines([{"text": "the cat"}, {"text": "<s>the cat<|end|>"}]))
    assert decoded(data) == ["<s>the cat<|end|>"] * 2
    assert decoded(data, supervised=True) == ["the cat<|end|>"] * 2


def test_a_weight_of_zero_keeps_a_reply_as_context(read):
    messages = [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    messages[1]["weight"] = 0
    assert decoded(read("weights.jsonl", lines([{"messages": messages}])), supervised=True) == ["d<|end|>"]


def test_all_tokens_can_be_supervised(read):
    data = read("all.jsonl", lines(ROWS), sft_train_on_completion_only=False)
    assert decoded(data, supervised=True) == [text.removeprefix("<s>") for text in TEXTS]


def test_a_tokenizer_with_no_template_gets_the_plain_format(read, tmp_path):
    tiny.make_tokenizer(template=None).save_pretrained(tmp_path / "base")
    data = read("rows.jsonl", lines(ROWS[2:]), model="gemma2-2b", tokenizer_path=tmp_path / "base")
    assert decoded(data) == ["<s>### User:\nPrice?\n\n### Assistant:\n1.50<|end|>\n\n"]
    assert decoded(data, supervised=True) == ["1.50<|end|>"]


BAD_LINES = {
    "not valid JSON": '{"prompt": "a", "completion": ',
    "unknown role 'asistant'. Did you mean assistant": '{"messages": [{"role": "asistant", "content": "a"}]}',
    "takes no images": '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
    "no content": '{"messages": [{"role": "user", "text": "a"}]}',
    "completion is empty": '{"prompt": "a", "completion": null}',
    "there twice": '{"prompt": "a", "completion": "b", "prompt": "c"}',
    "must be an object": "[1, 2]",
    "lone surrogate": '{"prompt": "\\ud83d", "completion": "b"}',
    "more than one shape": '{"prompt": "a", "completion": "b", "question": "c", "answer": "d"}',
    "nested deeper": '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "longer than the limit": json.dumps({"text": "a" * 2**23}),
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_row_is_named_or_else_skipped_and_counted(read, problem):
    with pytest.raises(UserError, match=f"bad.jsonl:3: .*{problem}"):
        read("bad.jsonl", f"{GOOD}\n\n{BAD_LINES[problem]}\n{GOOD}\n")
    data = read("bad.jsonl", skip_bad_rows=True)
    assert decoded(data) == [TEXTS[0]] * 2
    assert "1 of 3 rows skipped" in data.report()


BAD_FILES = {
    "a.json": (f"[{GOOD},\n\n{GOOD} {GOOD}]", ":2: not valid JSON"),
    "b.csv": ("prompt,completion\na,b\nc,d,e\n", ":3: the row has more cells"),
    "c.csv": ('prompt,completion\na,"b\nc,d\n', ":2: cannot read the row"),
    "d.jsonl": (b" " * 2**22 + lines(ROWS[:1]).encode("cp1252"), ": cannot be read: .*data_encoding=cp1252"),
    "e.xlsx": (workbook(["prompt", "completion"], ["a", 0.5], style="0%"), ":2: completion holds 0.5 in the format 0%"),
    "f.jsonl.gz": (gzip.compress(lines(ROWS).encode())[:-12], ": cannot be read"),
    "g.jsonl": ("", ": no example.*no rows"),
    "h.jsonl": ('{"messages": [{"role": "user", "content": "a"}]}', ": no example.*no supervised token"),
    "i.parquet": ("text", ":1: not a readable Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_unusable_file_says_where_and_why(read, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=name + message):
        read(name, content)


def test_everything_that_is_cut_or_dropped_is_counted(read):
    rows = [("a", "a"), ("a", " cat" * 20), (" cat" * 20, "a"), ("a", "a"), ("<|end|>", "a")]
    data = read("long.csv", table(rows), max_target_length=16)
    assert data.train.audit.counts == {"cut": 1, "cut_to_nothing": 1, "special_text": 1}
    assert data.train.audit.first["cut"].endswith("long.csv:3")
    assert data.train.examples.index["supervised"].sum() + data.train.audit.supervised_tokens_cut == 2 * 4 + 21
    assert "1 examples are duplicates" in data.report()


def test_a_holdout_splits_the_examples_and_a_leak_is_reported(read, chats):
    whole, split = read(train_file=chats, eval_file=chats), read(train_file=chats, eval_holdout_fraction=0.25)
    assert (len(split.train.examples), len(split.eval.examples)) == (16, 8)
    assert sorted(decoded(split) + decoded(split, split="eval")) == sorted(decoded(whole))
    assert "24 rows also occur in training" in whole.report()
    assert "also occur" not in split.report()


def test_a_second_run_uses_cached_tokens_until_something_changes(read, monkeypatch, tmp_path, logs):
    monkeypatch.setattr(cache, "SMALLEST_CACHED_BYTES", 0)
    keys = {"data_cache_dir": tmp_path / "cache", "max_target_length": 40}
    first, second = read("rows.jsonl", lines(ROWS), **keys), read("rows.jsonl", **keys)
    assert (decoded(first), first.report()) == (decoded(second), second.report())
    assert decoded(read("rows.jsonl", **keys | {"max_target_length": 99})) == TEXTS
    assert decoded(read("rows.jsonl", lines(ROWS[2:]), **keys)) == TEXTS[2:]
    assert logs.text.count("Using the tokens cached") == 1


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        (b"prompt,completion\ncaf\xe9,yes\n", "read as Windows-1252"),
        (b"Export of Monday\nprompt,completion\nwhy,yes\n", "1 row(s) above it are not data"),
        (b"prompt,completion\nwhy,yes\nprompt,completion\n", "left out a repeat of the header"),
        (b"prompt,completion\nwhy,yes\n" * 9, "rows.csv:3: left out a repeat of the header. (7 more like it.)"),
    ],
)
def test_a_warning_on_a_file_reaches_the_report_and_outlives_the_cache(
    read, monkeypatch, tmp_path, logs, content, remark
):
    monkeypatch.setattr(cache, "SMALLEST_CACHED_BYTES", 0)
    for attempt in (1, 2):
        data = read("rows.csv", content, data_cache_dir=tmp_path / "cache")
        data.log()
        assert data.report().count(remark) == 1 and logs.text.count(remark) == attempt
    assert "Using the tokens cached" in logs.text


def test_preview_prints_each_kept_example(model_folder, tmp_path, capsys):
    keys = {"model": model_folder("llama"), "train_file": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    assert preview.main(tiny.arguments(keys | {"format": "json"})) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["text"], line["supervised"]) for line in shown] == [
        (t, [f"{r}<|end|>"]) for t, (_, r) in zip(TEXTS, PAIRS, strict=True)
    ]
    assert preview.main(tiny.arguments(keys)) == 0
    assert "assistant\n[[007<|end|>]]" in capsys.readouterr().out


def test_the_demo_answers_follow_from_their_sentences():
    train, held_out = ([row["messages"] for row in rows] for rows in generated.demo_rows())
    for question, answer in train + held_out:
        assert all(str(value) in question["content"] for value in json.loads(answer["content"]).values())
    assert not {answer["content"] for _, answer in train} & {answer["content"] for _, answer in held_out}
