"""Reading prompts for a run that samples its replies, and laying groups of replies out as a batch."""

import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import sft
from sft.data.batching.groups import Group, GroupLayout, by_target, row_lengths
from sft.setup.settings import for_training

ASK = [{"role": "user", "content": "why the cat"}]
PROMPT = "<s><|turn|>user\nwhy the cat<|end|>\n<|turn|>assistant\n"


@pytest.mark.parametrize(
    ("name", "content", "keys", "reference"),
    [
        ("a.jsonl", {"prompt": ASK}, {}, None),
        ("a.jsonl", {"prompt": ASK, "question": "why", "answer": 4}, {}, "4"),
        ("a.jsonl", {"messages": [*ASK, {"role": "assistant", "content": "a dog"}]}, {}, "a dog"),
        ("a.jsonl", {"problem": "why the cat", "solution": {"a": 1}}, {}, '{"a": 1}'),
        ("a.csv", "\ufeffText;Category\r\nwhy the cat;dog\r\n", {}, "dog"),
        ("a.csv", "Q,Gold,answer\nwhy the cat,dog,no\n", {"train_data_columns": "Q,Gold"}, "dog"),
        ("a.csv", "a,b,c\nwhy,cat,dog\n", {"prompt_template": "{a} the {b}", "train_data_columns": "c"}, "dog"),
        ("a.txt", "why the cat\n", {}, None),
    ],
)
def test_prompts_and_references_are_found(read, name, content, keys, reference):
    data = read(name, content if isinstance(content, str) else json.dumps(content), reward="valid_json", **keys)
    problem = data.train.problem(0)
    assert (data.renderer.decode(list(problem.tokens)), problem.reference) == (PROMPT, reference)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "why"}, {}, "a.jsonl:2: a built-in score needs a reference"),
        ({"prompt": "why", "answer": " "}, {}, "a.jsonl:2: answer is empty"),
        ({"prompt": "why " * 70, "answer": "a"}, {"max_target_length": 64}, "a.jsonl:2: .*leaves no room"),
        ({"prompt": "why", "answer": "a", "image": "a.png"}, {}, "a.jsonl:2: .*only prompts of text"),
        ([1], {}, "a.jsonl:2: a row must be an object"),
    ],
)
def test_a_bad_row_is_named_or_skipped(read, row, keys, message):
    content = "\n".join(map(json.dumps, [{"prompt": "the cat", "answer": "a"}, row]))
    with pytest.raises(sft.UserError, match=message):
        read("a.jsonl", content, reward="exact_match", **keys)
    assert len(read("a.jsonl", content, reward="exact_match", skip_bad_rows=True, **keys).train.examples) == 1


def test_held_out_prompts_keep_their_columns_and_an_edited_column_is_other_data(read):
    def data(offset):
        rows = "".join(f"the cat {number},{number + offset}\n" for number in range(40))
        return read("a.csv", "prompt,size\n" + rows, reward="valid_json", eval_holdout_fraction=0.25)

    first = data(0)
    train, held = ([split.problem(n).cells for n in range(len(split.examples))] for split in first.splits)
    assert held and sorted(int(cells["size"]) for cells in train + held) == list(range(40))
    assert all(cells["prompt"] == f"the cat {cells['size']}" for cells in held)
    assert data(1).train.examples.fingerprint != first.train.examples.fingerprint


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dpo": True}, "reward and use_dpo"),
        ({"teacher_model": "a/b"}, "reward and teacher_model"),
        ({"train_file": None}, "needs prompts"),
        ({"rl.num_generations": 1}, "rl.num_generations=1"),
        ({"reward": [], "distill_on_policy": True}, "needs teacher_model"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, message):
    with pytest.raises(sft.UserError, match=message):
        for_training({"model": "a/b", "train_file": "a.csv", "reward": "chrf"} | keys)


TOKENS = st.lists(st.integers(1, 3), min_size=1, max_size=8)


@hypothesis.given(
    st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)), max_size=5),
    st.sampled_from([16, 64]),
    st.integers(1, 2),
    st.booleans(),
)
def test_each_reply_is_predicted_from_its_own_prompt(drawn, longest, rows, shares):
    groups = [Group(number, *group) for number, group in enumerate(drawn)]
    batch = GroupLayout(row_lengths(4, longest), rows, 2, 64, shares, packs=True).batch(groups)
    ids, positions, targets, weights = (
        getattr(batch.tokens, x).ravel() for x in ("ids", "positions", "targets", "weights")
    )
    samples, length = [(prompt, reply) for prompt, replies in drawn for reply in replies], batch.tokens.ids.shape[-1]
    for (prompt, reply), places in zip(samples, batch.target_places, strict=True):
        sources = places // length * length + batch.tokens.sources.ravel()[places] if shares else places
        assert targets[places].tolist() == reply and ids[sources].tolist() == (prompt + reply)[len(prompt) - 1 : -1]
        assert positions[sources[0]] == len(prompt) - 1
    assert np.array_equal(by_target(batch, [1.0] * len(samples), adds=True).ravel(), weights)
    if shares and longest == 64:  # No group is split.
        assert len(batch.work.positions) <= sum(len(prompt) + sum(map(len, replies)) for prompt, replies in drawn)
