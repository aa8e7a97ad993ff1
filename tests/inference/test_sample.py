"""`sft sample`: what is kept, that training reads it, and going on after a failure."""

import json

import pytest

import sft
from sft import sample as command
from sft.inference.engine import Completion
from sft.inference.model import LoadedModel
from tests import tiny
from tests.inference.test_calls import ASK, CALL, FUNCTION, TOOLS

# By the user's turn. The last reply to `river` is cut off.
REPLIES = {"cat": ["bird", "dog", "old stone"], "dog": ["bird", "", "stone"], "river": ["old", "old", "old..."]}
ROWS = [
    {"id": number, "text": text, "label": "dog" if text != "river" else "old"} for number, text in enumerate(REPLIES)
]


@pytest.fixture(scope="module")
def model(model_folder):
    return sft.load(model_folder("llama"), system="the river")


@pytest.fixture
def drawn(monkeypatch):
    """Stands in for the weights. Gives the number of each request."""
    numbers = []

    def finished(self, requests):
        for request in requests:
            numbers.append(request.number)
            text = REPLIES[self.renderer.decode(request.tokens).rpartition("user\n")[2].partition("<|end|>")[0]]
            text, stop = text[request.number % 3], self.renderer.tokenizer.eos_token_id
            tokens = self.renderer.tokenizer.encode(text.strip("."), add_special_tokens=False)
            yield [Completion(request.number, tokens, [], *(["length"] if "." in text else ["stop", (), 0, stop]))]

    monkeypatch.setattr(LoadedModel, "finished", finished)
    return numbers


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_training_reads_what_is_kept(model, model_folder, drawn, tmp_path, ending, logs):
    def kept(keep, **keys):
        output = tmp_path / f"{keep}.{ending}"
        count = model.sample(ROWS, output, n=3, reward="exact_match", keep=keep)
        preview = sft.preview_data(model_folder("llama"), output, **keys)
        assert len(preview) == count and "system\nthe river" in str(preview)
        return list(preview)

    assert [x["supervised"] for x in kept("best")] == [["dog<|end|>"], ["old<|end|>"]]
    assert "1 prompts are left out" in logs.text and "1 replies are left out" in logs.text
    assert len(kept("all")) == 8 and "1 replies that were cut off" in logs.text
    pairs = [x["chosen"]["supervised"] + x["rejected"]["supervised"] for x in kept("pairs", use_dpo=True)]
    assert pairs == [["dog<|end|>", "old stone<|end|>"]]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "cat", "answer": "dog"},
        {"prompt": [{"role": "user", "content": "cat"}], "solution": "dog"},
        {"prompt": "cat", "completion": [{"role": "assistant", "content": "dog"}]},
        {"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dog"}], "label": True},
    ],
)
def test_the_reference_is_found_in_any_shape(model, drawn, tmp_path, row):
    model.sample([row], tmp_path / "out.jsonl", n=3, reward="exact_match", keep="all")
    assert [x["reward"] for x in lines(tmp_path / "out.jsonl")] == [0, 1, 0]


def test_a_function_gets_text_for_text_and_messages_for_turns(model, drawn, tmp_path):
    seen = []

    def reward(prompts, completions, completion_ids, topic, **kwargs):
        seen.extend(zip(prompts, completions, completion_ids, topic, strict=True))
        return [1] * len(prompts)

    ask = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "dog"}]
    model.sample([{"prompt": "cat"}, {"prompt": ask, "topic": 4}], tmp_path / "out.jsonl", n=3, reward=reward)
    ids = tiny.make_tokenizer().encode("bird<|end|>", add_special_tokens=False)
    assert (seen[0], seen[3]) == (("cat", "bird", ids, None), (ask, [{"role": "assistant", "content": "bird"}], ids, 4))
    assert [turn.get("weight") for turn in lines(tmp_path / "out.jsonl")[1]["messages"]] == [None, None, 0, None, None]


def test_a_failed_reward_costs_no_sampling(model, drawn, tmp_path):
    output = tmp_path / "out.jsonl"
    with pytest.raises(sft.RunFailed, match=r"lambda raised .* input_file:2.*kept in"):
        model.sample(ROWS, output, n=3, reward=lambda id: [1 / (x - 1) for x in id])
    with pytest.raises(sft.RunFailed, match="nothing to write"):
        model.sample(ROWS, output, n=3, reward="valid_json")
    assert model.sample(ROWS, output, n=3, reward="exact_match") == 2 and drawn == list(range(9))
    assert [(x["id"], x["source"]) for x in lines(output)] == [(0, "input_file:1"), (2, "input_file:3")]
    assert list(tmp_path.iterdir()) == [output]


def test_mistakes_are_refused_before_sampling(model, drawn, tmp_path):
    for rows, keys, message in [
        ([{"prompt": "cat"}], {"reward": "exact_match"}, "input_file:1: a built-in score needs a reference"),
        (ROWS, {"keep": "best"}, "needs a reward"),
        (ROWS, {"keep": "worst"}, "expected all or best or pairs"),
        (ROWS, {"reward": lambda answer: 0}, "takes answer"),
    ]:
        with pytest.raises(sft.UserError, match=message):
            model.sample(rows, tmp_path / "out.jsonl", **keys)
    assert not drawn


def test_the_command_writes_the_models_own_samples(model_folder, use_devices, tmp_path):
    use_devices(1)
    (tmp_path / "mine.py").write_text("def size(completions, **kwargs):\n    return list(map(len, completions))\n")
    keys = {"model": model_folder("llama"), "input_file": tiny.write_jsonl(tmp_path / "in.jsonl", ROWS[:1])}
    keys |= {"output": tmp_path / "out.jsonl", "n": 2, "max_new_tokens": 3, "keep": "all"}
    assert command.main(tiny.arguments(keys | {"reward": f"{tmp_path}/mine.py:size"})) == 0
    expected = sft.load(keys["model"]).generate("cat", n=2, temperature=1, max_new_tokens=3)
    found = [(x["messages"][-1]["content"], x["reward"]) for x in lines(keys["output"])]
    assert found == [(reply.message["content"], len(reply)) for reply in expected] and len(set(found)) == 2


def test_a_sampled_call_is_scored_against_the_rows_and_written_as_a_call(plain_model, script, tmp_path):
    script(CALL)
    calls = [{"type": "function", "function": x} for x in (FUNCTION, FUNCTION | {"arguments": {"port": "Oslo"}})]
    rows = [{"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS} for call in calls]
    assert plain_model.sample(rows, tmp_path / "out.jsonl", n=1, reward="tool_calls") == 1
    (row,) = lines(tmp_path / "out.jsonl")
    assert row["messages"][-1]["tool_calls"] == calls[:1] and row["tools"] == TOOLS and row["reward"] == 1
