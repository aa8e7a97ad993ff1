"""Scoring generated answers against their references. Loads no JAX."""

import json
import numbers
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sft.config.code import load_names
from sft.config.objects import FROM_PYTHON, Metric
from sft.errors import UserError, did_you_mean
from sft.metrics import tool_calls
from sft.metrics.answers import Answer
from sft.metrics.final_number import have_same_result
from sft.metrics.json_values import NOT_JSON, compare_fields, read_json
from sft.metrics.own_scores import OwnScore, part_name
from sft.metrics.tool_calls import TOOL_CALLS

# `json_fields` logs this many fields apart: those that the references have most often.
MOST_FIELDS = 32


class ClassScore(NamedTuple):
    label: str
    examples: int
    precision: float
    recall: float
    f1: float


BuiltIn = Callable[[Sequence[Answer]], float]
Score = BuiltIn | OwnScore


def class_scores(answers: Sequence[Answer]) -> list[ClassScore]:
    """For each label among the references. An answer that is no label only lowers its reference's recall."""
    expected, predicted = Counter(x.expected for x in answers), Counter(x.prediction for x in answers)
    right = Counter(x.prediction for x in answers if x.prediction == x.expected)
    return [
        ClassScore(
            label,
            count,
            right[label] / max(predicted[label], 1),
            right[label] / count,
            2 * right[label] / (count + predicted[label]),
        )
        for label, count in expected.items()
    ]


def _mean(each: Callable[[Answer], Any]) -> BuiltIn:
    return lambda answers: statistics.fmean(float(each(answer)) for answer in answers)


def _fields(answer: Answer) -> list[tuple[str, bool]]:
    return list(compare_fields(_json(answer), read_json(answer.expected)))


def _each_field(answers: Sequence[Answer]) -> dict[str, float]:
    found = defaultdict(list)
    for answer in answers:
        for path, is_right in _fields(answer):
            if path:
                found[part_name("json_fields", path)].append(is_right)
    commonest = sorted(found, key=lambda name: -len(found[name]))[:MOST_FIELDS]
    return {name: statistics.fmean(found[name]) for name in commonest}


def _json(answer: Answer) -> Any:
    return read_json(answer.prediction) if answer.stopped else NOT_JSON


def _chrf(answers: Sequence[Answer]) -> float:
    from sacrebleu.metrics.chrf import CHRF  # Takes a while to import.

    return CHRF().corpus_score([x.prediction for x in answers], [[x.expected for x in answers]]).score / 100


BUILT_IN: dict[str, BuiltIn] = {
    "exact_match": _mean(lambda x: x.prediction == x.expected),
    "macro_f1": lambda answers: statistics.fmean(score.f1 for score in class_scores(answers)),
    "valid_json": _mean(lambda x: _json(x) is not NOT_JSON),
    "equal_json": _mean(lambda x: NOT_JSON is not _json(x) == read_json(x.expected)),
    "json_fields": _mean(lambda x: statistics.fmean(is_right for _, is_right in _fields(x))),
    "final_number": _mean(lambda x: x.stopped and have_same_result(x.prediction, x.expected)),
    "chrf": _chrf,
    TOOL_CALLS: _mean(lambda x: tool_calls.judge(x).is_right),
}
# Further values that are logged beside a score.
PARTS = {"json_fields": _each_field, TOOL_CALLS: tool_calls.parts}
# For these, an answer that is much longer than every reference is wrong, however it would go on.
NEED_NO_SLACK = {"exact_match", "macro_f1"}


def score(metric: str, answer: str, reference: str) -> float:
    """One built-in score of an answer, from 0 to 1, as `eval_metrics` gives it.

    Args:
        metric: exact_match, macro_f1, valid_json, equal_json, json_fields, final_number, chrf or tool_calls.
        answer: The text to score. Reasoning up to `</think>` is skipped. For tool_calls, a call is a JSON object with a
            `name` and `arguments`, anywhere in the text.
        reference: The right answer. A number, a list or a dict, here or as `answer`, stands for its JSON.
    """
    if metric not in BUILT_IN:
        raise UserError(f"metric: there is no {metric}.{did_you_mean(metric, BUILT_IN)} Use {', '.join(BUILT_IN)}.")
    answer, reference = _as_text(answer, "answer"), _as_text(reference, "reference")
    with_calls = tool_calls.with_json_calls
    parsed = (with_calls(answer), with_calls(reference)) if metric == TOOL_CALLS else None
    return BUILT_IN[metric]([Answer(answer, reference, True, parsed)])


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str | numbers.Number):
        raise UserError(f"{name} must be text, not {value!r}.")
    return str(value)


def counted_by(name: str, answers: Sequence[Answer]) -> list[Answer]:
    return [x for x in answers if (x.counts_for_calls if name == TOOL_CALLS else x.counts_for_text)]


def measure(scores: Mapping[str, Score], answers: Sequence[Answer]) -> dict[str, float]:
    """Each score and its parts, by name. One that takes none of the answers is left out."""
    values = {}
    for name, function in scores.items():
        counted = counted_by(name, answers)
        if isinstance(function, OwnScore):
            values |= function.means(counted)
        elif counted:
            values[name] = function(counted)
            values |= PARTS[name](counted) if name in PARTS else {}
    return values


def with_own_values(scores: Mapping[str, Score], answer: Answer) -> Answer:
    """Calls the user's functions among `scores`, and keeps what they give with the answer."""
    own = {name: x.values(answer) for name, x in scores.items() if isinstance(x, OwnScore) and answer.counts_for_text}
    return answer._replace(own_values={**answer.own_values, **own})


def find_scores(entries: Sequence[str], given: Mapping[str, Metric]) -> dict[str, Score]:
    """`entries` is `eval_metrics`. Those that were functions in Python are taken from `given`, or else left out."""
    found = {}
    for entry in entries:
        source, _, name = entry.rpartition(":")
        if not source and name not in BUILT_IN:
            raise UserError(
                f"eval_metrics: there is no {name}.{did_you_mean(name, BUILT_IN)} Use {', '.join(BUILT_IN)}, or a "
                "function of an answer and its reference, as file.py:function."
            )
        if source and (
            name in BUILT_IN or name in found or re.fullmatch("avg_.*|total_weights|.*seconds|tool_calls_.*", name)
        ):
            raise UserError(f"eval_metrics: the name {name} is taken. Give your function another.")
        if source != FROM_PYTHON or name in given:
            found[name] = OwnScore(name, given.get(name) or _load(source, name)) if source else BUILT_IN[name]
    return found


def own_functions(entries: Sequence[str], given: Mapping[str, Metric]) -> dict[str, Metric]:
    """Those of `eval_metrics` that the user wrote, by name."""
    in_files = (entry.rpartition(":") for entry in entries if ":" in entry and not entry.startswith(FROM_PYTHON))
    return {name: _load(source, name) for source, _, name in in_files} | dict(given)


def _load(source: str, name: str) -> Metric:
    if not callable(function := load_names("eval_metrics", source).get(name)):
        raise UserError(f"eval_metrics: {source} has no function {name}.")
    return function  # type: ignore (its result is checked in use)
