"""The same conversation in every dialect gives the same tokens, and no key vanishes."""

import contextlib
import copy
import json

import datasets
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sft.data.dialects.contents import read_contents
from sft.data.dialects.fields import RecordNotes
from sft.errors import UserError
from sft.rendering.conversation import BadRow
from tests import tiny
from tests.data.test_data import decoded, lines, table
from tests.rendering.test_templates import FOLDER

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "rain", "description": "Looks it up."}
TEXT = st.text('ab é{}"', min_size=1, max_size=6).map(lambda text: f"x{text}x")
# An exchange is a question and an answer. With a city, the assistant first calls the tool, which gives `result`.
EXCHANGE = st.fixed_dictionaries({"user": TEXT, "reply": TEXT, "city": st.none() | TEXT, "result": TEXT})
CONVERSATION = st.fixed_dictionaries({"system": TEXT, "exchanges": st.lists(EXCHANGE, min_size=1, max_size=3)})
shares_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)


def spell(conversation, user, reply, call, result):
    turns = []
    for x in conversation["exchanges"]:
        calling = [call({"city": x["city"]}), result({"rain": x["result"]})] if x["city"] else []
        turns += [user(x["user"]), *calling, reply(x["reply"])]
    return turns


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def plain(role):
    return lambda text: {"role": role, "content": text}


def parts(role, make, key="content"):
    return lambda value: {"role": role, key: [make(value)]}


def openai(c):
    def call(arguments):
        function = {"name": "rain", "arguments": dumps(arguments)}
        return {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]}

    turns = spell(c, plain("user"), plain("assistant"), call, lambda x: plain("tool")(dumps(x)))
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    return {"messages": [plain("system")(c["system"]), *turns], "tools": tools}


def sharegpt(c):
    def said(speaker, make=str):
        return lambda value: {"from": speaker, "value": make(value)}

    call = said("function_call", lambda x: dumps({"name": "rain", "arguments": x}))
    turns = spell(c, said("human"), said("gpt"), call, said("observation", dumps))
    return {"conversations": turns, "system": c["system"], "tools": dumps([TOOL | {"parameters": SCHEMA}])}


def gemini(c):
    call = parts("model", lambda x: {"functionCall": {"name": "rain", "args": x}}, "parts")
    result = parts("user", lambda x: {"functionResponse": {"name": "rain", "response": x}}, "parts")
    turns = spell(c, *(parts(role, lambda x: {"text": x}, "parts") for role in ("user", "model")), call, result)
    tools = [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}]
    return {"systemInstruction": {"parts": [{"text": c["system"]}]}, "contents": turns, "tools": tools}


def bedrock(c):
    call = parts("assistant", lambda x: {"toolUse": {"toolUseId": "c1", "name": "rain", "input": x}})
    result = parts("user", lambda x: {"toolResult": {"toolUseId": "c1", "content": [{"json": x}]}})
    turns = spell(c, *(parts(role, lambda x: {"text": x}) for role in ("user", "assistant")), call, result)
    tools = {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]}
    return {"system": [{"text": c["system"]}], "messages": turns, "toolConfig": tools}


def anthropic(c):
    call = parts("assistant", lambda x: {"type": "tool_use", "id": "c1", "name": "rain", "input": x})
    result = parts("user", lambda x: {"type": "tool_result", "tool_use_id": "c1", "content": dumps(x)})
    turns = spell(c, plain("user"), parts("assistant", lambda x: {"type": "text", "text": x}), call, result)
    return {"system": c["system"], "messages": turns, "tools": [TOOL | {"input_schema": SCHEMA}]}


def responses(c):
    turns = spell(
        c,
        parts("user", lambda x: {"type": "input_text", "text": x}),
        lambda x: {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": x}]},
        lambda x: {"type": "function_call", "call_id": "c1", "name": "rain", "arguments": dumps(x)},
        lambda x: {"type": "function_call_output", "call_id": "c1", "output": dumps(x)},
    )
    tools = [{"type": "function"} | TOOL | {"parameters": SCHEMA}]
    return {"instructions": c["system"], "input": turns[:1], "output": turns[1:], "tools": tools}


def swift(c):
    def call(arguments):
        return plain("tool_call")(dumps({"name": "rain", "arguments": arguments}))

    turns = spell(c, plain("user"), plain("assistant"), call, plain("tool_response"))
    return {"messages": [plain("system")(c["system"]), *turns], "tools": dumps(openai(c)["tools"])}


def llama_factory(c):
    def typed(role, kind="text", make=str):
        return parts(role, lambda x: {"type": kind, "value": make(x)})

    call = typed("assistant", "tool_call", lambda x: dumps({"name": "rain", "arguments": x}))
    turns = spell(c, typed("user"), typed("assistant"), call, typed("tool", make=dumps))
    return {"messages": [typed("system")(c["system"]), *turns], "functions": [TOOL | {"parameters": SCHEMA}]}


def xtuner(c):
    """It has no calls, so the test gives it none."""
    first, *rest = ({"input": x["user"], "output": x["reply"]} for x in c["exchanges"])
    return {"conversation": [first | {"system": c["system"]}, *rest], "tools": openai(c)["tools"]}


DIALECTS = [openai, sharegpt, gemini, bedrock, anthropic, responses, swift, llama_factory]


@pytest.fixture
def rows(read):
    def run(*given, template="qwen2_5", **keys):
        keys = {"chat_template_path": FOLDER / f"{template}.jinja", "max_target_length": 4096} | keys
        return read("given", objects={"train_file": list(given)}, **keys)

    return run


def reply(**keys):
    return {"role": "assistant", "content": "last"} | keys


def asking(*turns, **columns):
    return {"messages": [plain("user")("why"), *turns]} | columns


@shares_fixtures
@given(CONVERSATION)
def test_every_dialect_gives_the_same_tokens_and_mask(rows, conversation):
    data = rows(*(dialect(conversation) for dialect in DIALECTS))
    assert len(set(data.train.examples.index["digest"])) == 1 and not data.train.audit.unused
    learned = decoded(data, supervised=True)[0]
    for x in conversation["exchanges"]:
        assert x["reply"] + "<|im_end|>" in learned and (not x["city"] or dumps({"city": x["city"]}) in learned)
    assert '"rain": ' not in learned and "Looks it up." in decoded(data)[0]
    no_calls = conversation | {"exchanges": [x | {"city": None} for x in conversation["exchanges"]]}
    ids, mask = rows(openai(no_calls)).train.examples[0]
    tokenized = {"input_ids": [*ids.tolist(), 0], "labels": [*(ids * mask - 100 * ~mask).tolist(), -100]}
    tokenized["attention_mask"] = [1] * len(ids) + [0]
    assert len(set(rows(openai(no_calls), xtuner(no_calls), tokenized).train.examples.index["digest"])) == 1


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


@settings(shares_fixtures, max_examples=60)
@given(CONVERSATION, st.sampled_from(DIALECTS), st.sampled_from(["zebra", "zebra_mask"]), st.data())
def test_an_unknown_key_anywhere_is_shown_to_the_model_or_named_in_the_audit_or_the_error(
    rows, conversation, dialect, key, data
):
    row = copy.deepcopy(dialect(conversation))
    data.draw(st.sampled_from(list(objects_in(row))))[key] = 1
    try:
        found = rows(row)
    except UserError as error:
        assert key in str(error)
    else:
        assert key in found.report() + decoded(found)[0]


@pytest.mark.parametrize(
    "mask",
    [
        {"loss": False},
        {"loss_weight": 0.0},
        {"Weight": "0"},
        {"train": False},
        {"masked": True},
        {"loss": False, "weight": 1},
    ],
)
def test_a_reply_that_is_marked_is_not_learned(rows, mask):
    row = asking(reply(content="first", **mask), plain("user")("again"), reply())
    assert decoded(rows(row), supervised=True) == ["last<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        (asking(reply(reasoning_content="So.", reasoning="")), "<think>\nSo.\n</think>\n\nlast"),
        (asking(reply(), reasoning="So."), "<think>\nSo.\n</think>\n\nlast"),
        (
            asking(reply(content=[{"type": "thinking", "thinking": "So.", "signature": "s"}, {"text": "last"}])),
            "So.\n</",
        ),
        (asking({"role": "model", "parts": [{"text": "So.", "thought": True}, {"text": "last"}]}), "So.\n</think>"),
        (
            asking({"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]}, reply()),
            "So.\n</think>\n\nlast",
        ),
        (
            asking({"from": "function_call", "value": '<think>\nSo.\n</think>\n{"name": "f", "arguments": {}}'}),
            "So.\n</",
        ),
        (asking(reply(tool_calls=[{"name": "f", "args": {"a": 1}}])), '"arguments": {"a": 1}'),
        (asking(reply(tool_calls=[{"name": "f", "arguments": dumps('{"a": 1}')}])), '"arguments": {"a": 1}'),
        (asking(reply(function_calls='f(a=1)\ng(b="c")')), '{"name": "g", "arguments": {"b": "c"}}'),
        (asking(reply(), {"role": "tool_call", "content": '{"name": "f"}'}), 'last\n<tool_call>\n{"name": "f"'),
        ({"prompt": "why", "completion": {"from": "Oslo"}}, '{"from": "Oslo"}'),
        ({"prompt": "why", "completion": '[{"role": "pilot"}]'}, '[{"role": "pilot"}]'),
    ],
)
def test_reasoning_calls_and_objects_are_learned_under_any_key(rows, row, learned):
    assert learned in decoded(rows(row, template="qwen3"), supervised=True)[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking(reply(loss=0.5)), "loss must be 0 or 1"),
        (asking(reply(tool_calls=[{"name": "f"}] * 1001)), "limit of 1,000 tool calls"),
        (asking(reply(content=" ")), "message 2: the assistant's content is empty"),
        (asking(reply(role="user", tool_calls=[{"name": "f"}])), "only an assistant makes tool calls"),
        (asking(reply(tool_calls=[{"arguments": {}}])), "a tool call must be an object with a name"),
        (asking(reply(tool_calls=[{"name": "f", "arguments": "[1]"}])), "the arguments of f must be an object"),
        (asking(reply(), tools=[{"name": 1}]), "a tool must be an object with a name"),
        (asking(reply(reasoning="a"), reasoning="b"), "which reply the column reasoning belongs to"),
        (asking(reply(mask=True)), "the key mask of a turn"),
        (asking(reply(reasoning="a", thinking="b")), "both reasoning and thinking"),
        (asking(reply(tool_calls=[{"name": "f", "kwargs": {"a": 1}}])), "has kwargs"),
        (asking(reply(function_calls="f(1)")), "must name each argument"),
        (asking(reply(content=[{"inlineData": {"data": "AA"}}])), "it has an image"),
        (asking(reply(), images=["a.png"]), "the column images"),
        (asking(reply(), label="good"), "label must be true or false"),
        ({"text": "why", "queue": "billing"}, "train_data_columns=text,queue learns queue from text"),
        ({"question": "why", "text": "because"}, "train_data_columns=question,text"),
        ({"system": "s", "bot_says": "b", "client": "a"}, "train_data_columns=client,bot_says"),
        ({"a1": "b", "b1": "a"}, "train_data_columns=PROMPT,REPLY"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "Do not shift"),
        ({"input_ids": [5, 999]}, "input_ids has 999"),
    ],
)
def test_what_may_change_the_learning_is_refused_by_name(rows, row, message):
    with pytest.raises(UserError, match=message):
        rows(row)


def test_rows_and_keys_that_are_left_out_are_counted(rows):
    data = rows(asking(reply(content="no"), label=False), asking(reply(name="Ann"), label=True, id=1))
    assert decoded(data, supervised=True) == ["last<|im_end|>"]
    for line in ("1 of 2 rows left out", "Keys of a turn not used: name (1 rows)", "Columns not used: id (1 rows)"):
        assert line in data.report()
    assert "null arguments" in rows(asking(reply(tool_calls=[{"name": "f", "arguments": {"a": None}}]))).report()
    assert decoded(rows({"text": "the cat", "id": 1, "url": "u"})) == ["<s>the cat<|end|>"]


def test_a_stop_token_in_the_data_is_not_doubled(read):
    data = read("a.jsonl", lines([{"text": "the cat<|end|>\n"}, {"prompt": "why", "completion": "the cat<|end|>"}]))
    assert decoded(data, supervised=True) == ["the cat<|end|>"] * 2


def test_call_ids_become_nine_characters_where_the_template_demands_it(read, tmp_path):
    check = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ c.id }}{{ c.function | tojson }}"
    calls = f"{{% for c in m.tool_calls %}}{check}{{% endfor %}}{{{{ m.tool_call_id }}}}<|end|>"
    (template := tmp_path / "nine.jinja").write_text(tiny.TEMPLATE.replace("<|end|>", calls))
    row = asking(reply(tool_calls=[{"id": "call_" + "x" * 24, "name": "f"}]), plain("tool")("wet"), reply())
    assert decoded(read("a.jsonl", lines([row]), chat_template_path=template))[0].count("call00000") == 2


def test_a_dataframe_a_dataset_and_a_saved_dataset_give_what_their_file_gives(read, tmp_path):
    calls = [asking(reply(tool_calls=[{"name": "f", "arguments": {key: "v"}}])) for key in "ab"]
    pd.DataFrame(calls).to_parquet(tmp_path / "calls.parquet")
    keys = {"chat_template_path": FOLDER / "qwen2_5.jinja"}
    expected = decoded(read("calls.jsonl", lines(calls), **keys))
    assert decoded(read("x", objects={"train_file": pd.read_parquet(tmp_path / "calls.parquet")}, **keys)) == expected

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["cat", "dog"]))
    labelled = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    labelled.to_parquet(tmp_path / "labels.parquet")
    datasets.DatasetDict(train=labelled, test=labelled.select([0])).save_to_disk(tmp_path / "saved")
    for data in (read("labels.parquet"), read("saved"), read("x", objects={"train_file": labelled})):
        assert decoded(data, supervised=True) == ["dog<|end|>", "cat<|end|>"]


def test_hf_path_keeps_dates_as_they_are_written(read, tmp_path):
    (tmp_path / "set").mkdir()
    tiny.write_jsonl(tmp_path / "set/train.jsonl", [{"prompt": "when", "completion": "2031-05-02"}])
    assert decoded(read(hf_path=tmp_path / "set"), supervised=True) == ["2031-05-02<|end|>"]


@pytest.mark.parametrize("pattern", ["set", "set/**/*.jsonl"])
def test_files_go_to_the_split_that_they_are_named_for(read, tmp_path, pattern):
    names = ["a_train.jsonl", "more.jsonl", "dev/0.jsonl", "test-0001.jsonl", ".copies/train.jsonl"]
    for name in names:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(tmp_path / "set" / name, [{"text": name}])
    data = read(pattern)
    assert decoded(data, supervised=True) == [f"{name}<|end|>" for name in names[:2]]
    assert decoded(data, True, "eval") == ["dev/0.jsonl<|end|>"] and "test-0001.jsonl (test split)" in data.report()
    with pytest.raises(UserError, match="has only eval or test files"):
        read("set/test*")


def test_plain_text_is_read_by_paragraph_and_a_data_row_is_no_header(read):
    assert decoded(read("a.txt", "the\ncat\n\n \r\na dog\n"), supervised=True) == ["the\ncat<|end|>", "a dog<|end|>"]
    with pytest.raises(UserError, match="found the columns kind, body"):
        read("a.csv", table([("note", "a"), ("text", "b"), ("note", "c")], ("kind", "body")))


@pytest.mark.parametrize("role", [{"role": "ai"}, {"Role": "Assistant "}, {"from": "AI"}, {"type": "ai"}])
def test_a_preferred_reply_keeps_its_prompt_under_any_name_for_the_assistant(rows, role):
    def pair(speaker):
        return {"prompt": "why", "chosen": [speaker | {"content": "so"}], "rejected": [speaker | {"content": "no"}]}

    found, expected = (rows(pair(speaker), use_dpo=True).train for speaker in (role, {"role": "assistant"}))
    assert found.examples.fingerprint == expected.examples.fingerprint


@pytest.mark.parametrize("column", ["prompt", "chosen"])
def test_a_turn_with_no_content_in_a_pair_is_a_bad_row(rows, column):
    with pytest.raises(UserError, match=r"train_file:1: .*no content"):
        rows({"prompt": "why", "chosen": "so", "rejected": "no", column: [{"role": "user"}]}, use_dpo=True)


def with_each_value_replaced(value, odd):
    yield odd
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for replaced in with_each_value_replaced(value[key], odd):
                changed = copy.copy(value)
                changed[key] = replaced
                yield changed


@pytest.mark.parametrize("odd", [["a"], {"a": 1}, [{"a": [1]}], 7, True, None])
def test_an_odd_value_anywhere_is_read_or_is_a_bad_row(odd):
    conversation = {"system": "be", "exchanges": [{"user": "why", "reply": "so", "city": "Oslo", "result": "wet"}]}
    pair = {"prompt": [plain("user")("why")], "chosen": [reply(type="message")], "rejected": reply(content="no")}
    for record in [*(dialect(conversation) for dialect in DIALECTS), pair]:
        for changed in with_each_value_replaced(record, odd):
            with contextlib.suppress(BadRow):
                read_contents(changed, (), record is pair, RecordNotes())


@pytest.mark.parametrize(
    "turn",
    [
        {"role": ["assistant"], "content": "so"},
        {"type": {"a": 1}, "content": "so"},
        reply(content=[{"type": ["text"], "text": "so"}]),
        reply(tool_calls=[{"id": ["a"], "name": "rain"}]),
    ],
)
def test_a_list_or_an_object_as_a_role_a_type_or_an_id_is_a_bad_row(rows, turn):
    with pytest.raises(UserError, match="train_file:1: message 2: "):
        rows(asking(turn))


def on_channel(channel, content, **keys):
    return {"role": "assistant", "channel": channel, "content": content} | keys


def test_the_channels_of_gpt_oss_make_one_reply():
    call = {"name": "rain", "arguments": {"city": "Oslo"}}
    as_channels = asking(
        on_channel("analysis", "Look."),
        on_channel("commentary", '{"city": "Oslo"}', recipient="functions.rain", content_type="json"),
        {"role": "tool", "name": "functions.rain", "channel": "commentary", "content": "wet"},
        on_channel("Analysis", "So."),
        on_channel("final", "last"),
    )
    as_replies = asking(
        reply(content="", thinking="Look.", tool_calls=[call]), plain("tool")("wet"), reply(thinking="So.")
    )
    notes = RecordNotes()
    assert read_contents(as_channels, (), False, notes) == read_contents(as_replies, (), False, RecordNotes())
    assert not notes.unused
    with pytest.raises(BadRow, match="content is empty"):
        read_contents(asking(on_channel("analysis", "So.")), (), False, notes)


@pytest.mark.parametrize(
    ("written", "weight"), [(2, 2), (0.25, 0.25), ("1e-2", 0.01), (" 0,5 ", 0.5), (True, 1), (None, 1)]
)
def test_a_weight_on_a_row_or_a_reply_is_any_number_from_zero_up(written, weight):
    (found,) = read_contents(asking(reply(weight=written)), (), False, RecordNotes())
    assert found.weight_of(1) == weight
    pair = {"prompt": "why", "chosen": "so", "rejected": "no"}
    for record in (asking(reply()), {"text": "so"}, {"input_ids": [5, 6]}, pair):
        assert read_contents(record | {"Weight": written}, (), record is pair, notes := RecordNotes())
        assert notes.weight == weight and not notes.unused


@pytest.mark.parametrize("written", [-1, "heavy", float("inf"), "1,000", [1]])
def test_any_other_weight_is_refused(written):
    for record in (asking(reply(weight=written)), asking(reply(), weight=written)):
        with pytest.raises(BadRow, match="weight must be a number from 0 up"):
            read_contents(record, (), False, RecordNotes())
