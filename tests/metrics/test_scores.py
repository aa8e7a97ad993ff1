import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

import sft
from sft.errors import UserError
from sft.metrics.answers import Answer
from sft.metrics.best import Ranking, is_score
from sft.metrics.own_scores import OwnScore
from sft.metrics.scores import BUILT_IN, find_scores, measure


@pytest.mark.parametrize(
    ("name", "text", "reference", "expected"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", "<think>hm</think> yes", "<think>\n\n</think>\n\nyes", 1),
        ("valid_json", '{"a": [1]}', "", 1),
        ("valid_json", "NaN", "", 0),
        ("equal_json", '{"b": 1.0, "a": null}', '{"a":null,"b":1}', 1),
        ("equal_json", "[true]", "[1]", 0),
        ("equal_json", "{", "{", 0),
        ("equal_json", '```json\n{"a": 1}\n```', '```\n{"a":1}\n```', 1),
        ("equal_json", 'Here:\r\n```JSON\r\n{"a": "```"}\r\n```\r\nDone.', '{"a": "```"}', 1),
        ("equal_json", "```json\n[1]\n```\nRun:\n```sh\nls\n```", "```[1]```", 1),
        ("equal_json", '```json\n{"a": 2}\n```', '{"a": 1}', 0),
        ("valid_json", "~~~\ntrue\n~~~", "", 1),
        ("valid_json", '```json\n{"a": \n```', "", 0),
        (
            "json_fields",
            '{"a": 1, "b": {"c": 2, "d": [0]}, "x": 0}',
            '{"a": 1, "b": {"c": 2, "d": [4]}, "e": null}',
            0.5,
        ),
        ("json_fields", "no", "no", 0),
        ("final_number", "so 7", "7", 1),
    ],
)
def test_one_answer(name, text, reference, expected):
    assert sft.score(name, text, reference) == expected
    assert BUILT_IN[name]([Answer(text, reference, False)]) == 0


SAME_NUMBER = [
    ("so 3 + 4 makes $1,234.50.", "6*2=<<6*2=12>>12\n#### 1234.5"),
    ("pages 3-4", "4"),
    ("1,2,3", "3"),
    ("a loss of -$8", "$-8"),
    ("It is \u22124, or negative 4", "-4"),
    (r"\boxed{7{,}250} in 3 days", "7250"),
    (r"\boxed{\$1,\!200 \text{ a year}}", "1 200"),
    (r"\boxed{2} or rather \boxed{x = -\dfrac{3}{4}}", "-0.75"),
    (r"$\frac12$", "2/4"),
    ("2 1/2 cups", r"2\frac{1}{2}"),
    ("2½", "2,5"),
    ("1.234,50 €", r"\boxed{+1234.5.}"),
    ("1.5e3", r"1.5 \times 10^{3}"),
    ("2^{10}", "1024"),
    ("$2.5 million", "25,00,000"),
    ("12 m^2", r"\boxed{12^\circ}"),
    ("40%", "0.4"),
    (r"\boxed{40\%}", "40"),
    ("at 04:30 pm.", "4:30"),
    ("The answer is **18** dollars for 7 days. That took 3 steps.", "18"),
    ("The answer is 3 + 4 = 7.", "7"),
    ("#### 1. Add\nThat gives 9.", "9"),
    ("答案是42。", "42"),
    (r"\boxed{\sqrt{12}}", r"so $2\sqrt{3}$."),
    (r"\boxed{\sqrt{9}}", "3"),
]
OTHER_NUMBER = [
    ("it is -4", "4"),
    ("-€8", "8"),
    ("1/4", "3/4"),
    ("11:15", "2:15"),
    ("2:15 am", "2:15 p.m."),
    ("1:2", "0.5"),
    ("2031-05-02", "2030-05-02"),
    ("3,5", "4,5"),
    ("50%", "0.5%"),
    ("5 million", "5"),
    (r"\boxed{2{,}100}", r"\boxed{6{,}100}"),
    (r"\boxed{2x}", "2"),
    (r"2\sqrt{3}", r"5\sqrt{3}"),
    ("3π", "3"),
    (r"\boxed{x = 1, y = 2}", r"\boxed{x = 3, y = 2}"),
    ("1/0", "1/0"),
    ("none", "none"),
]


@pytest.mark.parametrize(
    ("texts", "expected"), [*((x, 1) for x in SAME_NUMBER), *((x, 0) for x in OTHER_NUMBER)], ids=str
)
def test_the_final_number_is_the_one_that_a_person_reads(texts, expected):
    assert sft.score("final_number", *texts) == sft.score("final_number", *reversed(texts)) == expected


@given(st.integers(-(10**9), 10**9), st.sampled_from([",", "{,}", "", "\u202f"]), st.sampled_from(["$", "€", ""]))
def test_a_number_equals_only_itself_in_any_spelling(number, separator, currency):
    written = f"{'-' * (number < 0)}{currency}{abs(number):,}".replace(",", separator)
    for text in (f"2 and 2: {written}.", rf"\boxed{{{written}}} in 2 days"):
        assert [sft.score("final_number", text, x) for x in (number, number + 1000, -number)] == [1, 0, number == 0]


@given(st.lists(st.sampled_from([*"109-/:.,^e{} %`", "9" * 5000, "answer: ", '{"name": ']), max_size=8).map("".join))
def test_any_text_gets_a_score(text):
    assert all(0 <= sft.score(name, text, text) <= 1 for name in BUILT_IN)


def test_symbolic_results_are_compared_outside_the_main_thread_too():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(sft.score, "final_number", r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt2}").result() == 1


def test_chrf_is_that_of_all_answers_together():
    texts, references = ["the old dog", "a river"], ["the old dogs", "the small river"]
    found = BUILT_IN["chrf"]([Answer(*pair, True) for pair in zip(texts, references, strict=True)])
    assert found == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score / 100)


def test_each_json_field_is_logged_apart_and_should_be_high():
    reference = json.dumps({"loss": 1, "to/from": {"city": "Oslo"}})
    answers = [Answer(text, reference, True) for text in (reference, '{"loss": 1.0}')]
    expected = {"json_fields": 0.75, "json_fields.loss": 1, "json_fields.to_from.city": 0.5}
    assert measure(find_scores(["json_fields"], {}), answers) == expected
    lines = [{"step": step, "eval/json_fields.loss": step} for step in (0, 1)]
    assert Ranking("json_fields.loss").best_step(lines) == 1 and is_score("eval/json_fields.seconds")


def test_score_explains_a_wrong_argument():
    with pytest.raises(UserError, match="Did you mean final_number"):
        sft.score("final_numbers", "1", "1")
    with pytest.raises(UserError, match="reference must be text"):
        sft.score("exact_match", "None", None)


@given(st.lists(st.tuples(st.sampled_from("abcx"), st.sampled_from("abc")), min_size=1))
def test_macro_f1_is_the_mean_over_the_references_labels(pairs):
    def f1(label):
        right = pairs.count((label, label))
        precision, recall = (right / max(1, sum(pair[side] == label for pair in pairs)) for side in (0, 1))
        return 2 * precision * recall / (precision + recall) if right else 0

    labels = {reference for _, reference in pairs}
    assert BUILT_IN["macro_f1"]([Answer(*pair, True) for pair in pairs]) == pytest.approx(
        sum(map(f1, labels)) / len(labels)
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda answer, reference, scale=3: scale, {"mine": 3}),
        (lambda *texts: len(texts), {"mine": 2}),
        (lambda answer, reference, record: record["n"], {"mine": 1.5}),
        (lambda answer, reference, record, /: record["n"], {"mine": 1.5}),
        (lambda answer, reference, scale=2, *, row=None: scale * row["n"], {"mine": 3}),
        (lambda answer, reference: None if answer == "a" else 7, {"mine": 7}),
        (lambda answer, reference: None, {}),
        (lambda answer, reference: {"mine": 1, "to/from": answer == "a" or None}, {"mine": 1, "mine.to_from": 1}),
    ],
)
def test_a_users_function_may_take_the_row_give_a_dict_or_skip(function, expected):
    answers = [Answer("a", "a", True, row={"n": 1}), Answer("b", "a", True, row={"n": 2})]
    assert measure({"mine": OwnScore("mine", function)}, answers) == expected


def test_a_function_in_a_file_and_a_misspelled_name(tmp_path):
    (tmp_path / "mine.py").write_text("def longer(answer, reference):\n    return len(answer) > len(reference)")
    answers = [Answer("ab", "a", True), Answer("a", "a", True)]
    assert measure(find_scores([f"{tmp_path}/mine.py:longer"], {}), answers) == {"longer": 0.5}
    with pytest.raises(UserError, match="Did you mean exact_match"):
        find_scores(["exact"], {})
