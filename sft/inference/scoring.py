"""Answering the eval prompts, and scoring the answers, for `eval_metrics` and for the report."""

import functools
import itertools
import logging
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from sft.config.objects import Objects
from sft.data.prepare import Data
from sft.errors import RunFailed, UserError
from sft.inference.drafts import Drafts
from sft.inference.engine import Engine, Request
from sft.inference.questions import Question, QuestionReader
from sft.inference.sampling import Sampling
from sft.metrics.answers import Answer
from sft.metrics.own_scores import OwnScore, is_value_of
from sft.metrics.scores import BUILT_IN, NEED_NO_SLACK, Score, find_scores, measure, with_own_values
from sft.metrics.sinks import Line
from sft.metrics.tool_calls import TOOL_CALLS
from sft.models.decoder import Decoder
from sft.progress import progress
from sft.setup.run_spec import RunSpec
from sft.setup.tokens import stop_ids

log = logging.getLogger(__name__)

# An answer may be this many tokens longer than the longest reference: a label, which may be spelled in other tokens,
# and any other answer, which may be a little wordy.
LABEL_SLACK, SLACK = 4, 32
PROBED_REFERENCES = 16

Scores = Mapping[str, Score]


class _Part(NamedTuple):
    """What is averaged under one prefix of the eval line: the headline's sets, or one set."""

    numbers: list[int]
    """Of its questions."""
    scores: Scores


def with_default_metrics(spec: RunSpec, data: Data) -> RunSpec:
    """Adds `tool_calls` if the eval data has calls, unless `eval_metrics` is set."""
    if spec.config.eval_metrics or "eval_metrics" in spec.settings.given:
        return spec
    if not (spec.eval_shape and data.eval and data.renderer and _reader(spec, data).finds_calls()):
        return spec
    log.info("The eval data has tool calls, so each eval scores them. eval_metrics=[] turns that off.")
    return replace(spec, settings=spec.settings.decide({"eval_metrics": [TOOL_CALLS]}))


class Scorer:
    """Answers some sets of questions greedily, and scores the answers."""

    def __init__(
        self,
        spec: RunSpec,
        reader: QuestionReader,
        sets: Mapping[str, list[Question]],
        scores: Scores,
        apart: Mapping[str, Scores] | None = None,
    ) -> None:
        """`scores` are the headline's. `apart` has the sets that do not count in the headline, each with its scores."""
        self.scores, self.questions = scores, list(itertools.chain(*sets.values()))
        self.answered: dict[int, list[Answer]] = {}
        """The answers of step 0 and of the latest step, for the report."""
        self.drafts = Drafts(spec.base.spec.switch_length, spec.options.dtype)
        self._spec, self._reader, self._sets, self._apart = spec, reader, sets, apart or {}
        self._set_names = [name for name, questions in sets.items() for _ in questions]
        self._parts = {"": _Part([n for n, name in enumerate(self._set_names) if name not in self._apart], scores)}
        for name in filter(None, sets):
            numbers = [number for number, other in enumerate(self._set_names) if other == name]
            self._parts[f"{name}/"] = _Part(numbers, self.scores_of(name))

    @classmethod
    def for_evals(cls, spec: RunSpec, data: Data, objects: Objects) -> "Scorer | None":
        """Every eval prompt, scored by `eval_metrics`. None if there are no such metrics, or no evals."""
        config = spec.config
        known = find_scores(config.all_eval_metrics, objects.eval_metrics)
        if len(known) < len(config.all_eval_metrics):
            log.warning("The run's eval_metrics that were functions in Python are not stored, and are left out.")
        if not (known and spec.eval_shape and data.eval and data.renderer):
            return None
        for_report = [OwnScore(*named) for named in objects.report_metrics.items()]
        reader, members = _reader(spec, data, [*known.values(), *for_report]), data.eval.members()

        def scores_of(set_name: str) -> Scores:
            names = [entry.rpartition(":")[2] for entry in config.eval_metrics_of(set_name)]
            return {name: known[name] for name in names if name in known}

        headline = [name for name in members if name not in data.eval.apart]
        apart = {name: scores_of(name) for name in members if name in data.eval.apart}
        sets: dict[str, list[Question]] = {}
        for names in (headline, *([name] for name in apart)):
            numbers = {name: members[name].tolist() for name in names}
            sets |= _questions(spec, reader, numbers, scores_of(names[0]))
        if not any(sets.values()):
            return None
        return cls(spec, reader, {name: sets[name] for name in members}, scores_of(headline[0]), apart)

    @classmethod
    def for_report(cls, spec: RunSpec, data: Data, scores: Iterable[Score] = ()) -> "Scorer | None":
        """The headline's first `report_prompts` prompts whose reference is short enough. None if there are none.

        `scores` are those that the caller will give the answers.
        """
        assert data.eval
        config, reader = spec.config, _reader(spec, data, scores)
        members = (x.tolist() for name, x in data.eval.members().items() if name not in data.eval.apart)
        replies = reader.last_replies(itertools.chain.from_iterable(members))
        short = (x for x in replies if len(x.reference) < config.report_max_new_tokens)
        if not (questions := list(itertools.islice(short, config.report_prompts))):
            return None
        limit = min(max(len(question.reference) for question in questions) + SLACK, config.report_max_new_tokens)
        return cls(spec, reader, {"": [question._replace(max_new_tokens=limit) for question in questions]}, {})

    def headline(self) -> "Scorer | None":
        """This scorer and its answers so far, without the sets that are apart. None if that leaves no question."""
        if not self._apart:
            return self
        sets = {name: questions for name, questions in self._sets.items() if name not in self._apart}
        scorer, numbers = Scorer(self._spec, self._reader, sets, self.scores), self._parts[""].numbers
        scorer.answered = {step: [answers[number] for number in numbers] for step, answers in self.answered.items()}
        return scorer if numbers else None

    def scores_of(self, set_name: str) -> Scores:
        return self._apart.get(set_name, self.scores)

    def measured_names(self, wanted: str) -> list[str]:
        """Values of an eval line, as `best_metric` names them. `wanted` is among them if it is measured."""
        if self.is_own(wanted):
            prefix, given = wanted.removesuffix(wanted.rpartition("/")[2]), {}
            for _, values in self._own_values_of_references(wanted):
                given |= {prefix + name: None for name in values}
                if wanted in given:
                    break
            return list(given) or [wanted]  # A function may skip every right answer.
        names = [prefix + name for prefix, part in self._parts.items() for name in part.scores]
        if wanted not in names:
            for prefix, part in self._parts.items():
                built_in = {name: score for name, score in part.scores.items() if name in BUILT_IN}
                right = [self._right_answer(self.questions[number]) for number in part.numbers]
                names += [prefix + name for name in measure(built_in, right) if name not in built_in]
        return names

    def answers(
        self, model: Decoder, should_stop: Callable[[], bool] = lambda: False, for_scores_only: bool = False
    ) -> list[Answer]:
        """The answers to `questions`. If `should_stop` cuts that short, only those before the first unfinished one."""
        finished = self.finished_answers(model, should_stop, for_scores_only)
        return [finished[number] for number in itertools.takewhile(finished.__contains__, itertools.count())]

    def finished_answers(
        self, model: Decoder, should_stop: Callable[[], bool], for_scores_only: bool = False
    ) -> dict[int, Answer]:
        """By the question's number. `should_stop` is asked after each step.

        Decoding starts where `drafts` cannot tell how an answer goes on. They are used up, as the model may change.
        With `for_scores_only`, an answer that only `exact_match` reads is cut off where it is certain to be wrong.
        """
        drafts = [self.drafts.known(question)[: question.max_new_tokens] for question in self.questions]
        self.drafts.clear()
        engine = functools.cache(lambda: Engine.for_run(self._spec, model, self._reader.stops))
        finished: dict[int, Answer] = {}
        with progress(f"Answering the {self._reader.split_name} prompts", len(self.questions)) as bar:
            for name, numbers in itertools.groupby(range(len(self.questions)), self._set_names.__getitem__):
                requests, may_cut = {}, for_scores_only and self.scores_of(name).keys() == {"exact_match"}
                for number in numbers:
                    question, draft = self.questions[number], drafts[number]
                    room = question.max_new_tokens - len(draft)
                    if draft and draft[-1] in self._reader.stops:
                        finished[number] = self._reader.answer(question, draft[:-1])
                    elif not room or (may_cut and self._reader.has_left_reference(question, draft)):
                        finished[number] = self._reader.answer(question, draft, stopped=False)
                    else:
                        prompt, tiles = question.prompt + draft, self._reader.tiles
                        requests[number] = Request(number, prompt, Sampling(room), tiles=tiles)
                for grown in engine().run(requests.values()) if requests else [[]]:
                    for reply in (reply for reply in grown if reply.finish_reason):
                        question = self.questions[reply.number]
                        tokens = [*requests[reply.number].tokens[len(question.prompt) :], *reply.tokens]
                        finished[reply.number] = self._reader.answer(question, tokens, reply.finish_reason == "stop")
                    bar.update(len(finished) - bar.n)
                    if should_stop():
                        return finished
        return finished

    def is_own(self, key: str) -> bool:
        """Whether a value, as `best_metric` names it, comes from a function of the user's."""
        return self._own_score(key) is not None

    def is_greater_better(self, key: str) -> bool:
        """Which way such a value points: whether right answers score above wrong ones, such as empty ones."""
        name, found = key.rpartition("/")[2], self._own_score(key)
        assert found
        given = ((question, values[name]) for question, values in self._own_values_of_references(key) if name in values)
        probed = list(itertools.islice(given, PROBED_REFERENCES))
        questions, references = [question for question, _ in probed], [question.reference for question, _ in probed]
        for wrong in ([[]] * len(references), [*references[1:], *references[:1]]):
            try:
                value = found[0].means(list(map(self._reader.answer, questions, wrong))).get(name)
            except RunFailed as error:
                log.info("%s", error)
                continue
            if value is not None:
                right = statistics.fmean(value for _, value in probed)
                if right > value or right < value:  # NaN is neither.
                    return right > value
        raise UserError(
            f"best_metric={key}: right and wrong answers get the same score, or none, so it is not clear whether it "
            "should be high or low. Set greater_is_better to true or false."
        )

    def line(self, step: int, answers: list[Answer], for_scores_only: bool = False) -> Line:
        """The scores of the headline's answers and of each set's, as part of an eval line."""
        answers = [with_own_values(self.scores_of(name), x) for name, x in zip(self._set_names, answers, strict=True)]
        self.answered = {earlier: x for earlier, x in self.answered.items() if earlier == 0}
        if not (for_scores_only and any(part.scores.keys() == {"exact_match"} for part in self._parts.values())):
            self.answered[step] = answers
        return {
            f"eval/{prefix}{name}": value
            for prefix, part in self._parts.items()
            for name, value in measure(part.scores, [answers[number] for number in part.numbers]).items()
        }

    def _own_score(self, key: str) -> tuple[OwnScore, _Part] | None:
        name = key.rpartition("/")[2]
        part = self._parts.get(key.removesuffix(name))
        for score in part.scores.values() if part else ():
            if part and isinstance(score, OwnScore) and is_value_of(name, score.name):
                return score, part

    def _own_values_of_references(self, key: str) -> Iterator[tuple[Question, Mapping[str, float]]]:
        """What the function behind `key` gives each right answer."""
        found = self._own_score(key)
        assert found
        score, part = found
        for question in (self.questions[number] for number in part.numbers):
            if question.counts_for_text:
                yield question, score.values(self._right_answer(question))

    def _right_answer(self, question: Question) -> Answer:
        return self._reader.answer(question, question.reference)


def _questions(
    spec: RunSpec, reader: QuestionReader, examples: Mapping[str, list[int]], scores: Scores
) -> dict[str, list[Question]]:
    """The questions of some sets that have the same scores, with the room for an answer that those need."""
    of_text = scores.keys() - {TOOL_CALLS}
    sets = {
        name: reader.questions(numbers, for_text=bool(of_text), for_calls=TOOL_CALLS in scores)
        for name, numbers in examples.items()
    }
    questions = list(itertools.chain(*sets.values()))
    if TOOL_CALLS in scores and not any(x.counts_for_calls for x in questions):
        data = " and ".join(filter(None, sets)) or "the eval data"
        problem = f"eval_metrics=tool_calls: {data} has no whole reply in a conversation with tools."
        if TOOL_CALLS in spec.settings.given.get("eval_metrics", ()):
            raise UserError(f"{problem} Give its rows tools, or leave tool_calls out.")
        log.info("%s That score is left out.", problem)

    longest = max((len(x.reference) for x in questions if x.counts_for_text), default=0)
    text_limit = longest + LABEL_SLACK if of_text <= NEED_NO_SLACK else 2 * longest + SLACK
    # A reference in words alone may be far longer than any call, and the answer need not match it.
    calling = [x for x in questions if x.counts_for_calls and (x.expected.calls or x.expected.has_reasoning)]
    call_limit = 2 * max((len(x.reference) for x in calling), default=SLACK) + SLACK

    def limited(question: Question) -> Question:
        limits = [text_limit if question.counts_for_text else 0, call_limit if question.counts_for_calls else 0]
        limit = spec.config.eval_max_new_tokens or max(limits)
        # With only tool_calls, the report's exact match takes the references that an answer has room for.
        counts_for_text = question.counts_for_text if of_text else len(question.reference) < limit
        return question._replace(max_new_tokens=limit, counts_for_text=counts_for_text)

    return {name: list(map(limited, found)) for name, found in sets.items()}


def _reader(spec: RunSpec, data: Data, scores: Iterable[Score] = ()) -> QuestionReader:
    """The eval data's rows are read again only if one of `scores` takes them."""
    assert data.eval and data.renderer
    with_rows = any(isinstance(score, OwnScore) and score.takes_row for score in scores)
    return QuestionReader(data.eval, data.renderer, stop_ids(spec, data.renderer), with_rows)
