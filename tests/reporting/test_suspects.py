"""Which training rows the report names."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft.data.examples import Examples
from sft.metrics.example_losses import VISIT
from sft.reporting import suspects
from tests import tiny


def made(count):
    return Examples.of("made", [(np.arange(3), np.arange(3) > 0)] * count)


@given(seed=st.integers(0, 99), epochs=st.integers(1, 3))
def test_rows_that_resist_are_found_although_the_first_steps_have_higher_losses(seed, epochs):
    draw = np.random.default_rng(seed)
    order = np.concatenate([draw.permutation(1000) for _ in range(epochs)])
    wrong, falling = np.arange(0, 1000, 50), 10 * np.exp(-np.arange(len(order)) / 200) + 0.1
    visits = np.zeros(len(order), VISIT)
    visits["example"] = order
    visits["loss"] = falling * draw.uniform(0.5, 1.5, len(order)) * np.where(np.isin(order, wrong), 4, 1)
    examples = made(1001)
    ranked = suspects.most_suspect(suspects.suspicion(visits, examples), examples)
    assert len(ranked) == 1000, "the last example was never trained on"
    assert np.isin(ranked[:20], wrong).sum() >= 19


def test_a_long_label_is_as_suspect_as_a_short_one_of_equal_probability():
    lengths = np.array([2, 6] * 50)
    examples = Examples.of("made", [(np.arange(2 + n), np.arange(2 + n) > 1) for n in lengths])
    visits = np.zeros(100, VISIT)
    visits["example"], visits["loss"] = np.arange(100), 3 / lengths
    assert suspects.suspicion(visits, examples) == pytest.approx(np.ones(100))


def test_a_record_in_several_examples_is_named_once_by_its_worst():
    examples = made(4)
    examples.index["row"] = [1, 2, 2, 3]
    assert suspects.most_suspect(np.array([1.0, 2.0, 5.0, 3.0]), examples).tolist() == [2, 3, 0]


def ask(prompt, reply, **more):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], **more}


def pair(chosen, rejected):
    return {"prompt": "why", "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([ask("cat", "a"), ask("dog", "a"), ask("cat", "the"), ask("cat", "the")], [[[3, 4], [1]]]),
        ([ask("the cat", "a"), ask("the  cat ", "a"), ask("the cat", "a", weight=2)], []),
        ([ask("the cat", "a"), ask("the  cat ", "old")], [[[1], [2]]]),
        ([ask("cat", "a", system="old"), ask("cat", "the", system="green")], []),
        ([{"text": "the cat"}, {"text": "the dog"}], []),
        ([pair("cat", "dog"), pair("bird", "dog"), pair("dog", "cat")], [[[1], [3]]]),
    ],
)
def test_only_different_replies_to_one_prompt_conflict(read, rows, expected):
    examples = read("given", objects={"train_file": rows}, use_dpo="chosen" in rows[0]).train.examples
    found = suspects.conflicts(examples)
    assert [[[examples.place(number)[1] for number in reply] for reply in prompt] for prompt in found] == expected


def test_short_replies_that_recur_are_labels(read):
    labelled = [ask(word, "cat" if number % 2 else "dog") for number, word in enumerate(tiny.WORDS)]
    for rows, expected in [(labelled, True), (tiny.conversations(16, seed=1), False)]:
        assert suspects.has_labels(read("given", objects={"train_file": rows}).train.examples) == expected
