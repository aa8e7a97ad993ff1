"""The eval of a run that samples its replies: greedy answers to the held-out prompts, with their rewards."""

from collections.abc import Callable, Sequence

from sft.config.objects import Objects
from sft.data.prepare import Data
from sft.data.problem_split import ProblemSplit
from sft.errors import UserError
from sft.inference.questions import Question, QuestionReader
from sft.inference.samples import SampleReader
from sft.inference.scoring import Scorer
from sft.metrics.answers import Answer
from sft.metrics.own_scores import OwnScore, is_value_of, part_name
from sft.metrics.rewards import REWARD, Rewards, Scored
from sft.metrics.scores import Score, find_scores
from sft.models.decoder import Decoder
from sft.rendering.renderer import Renderer
from sft.setup.run_spec import RunSpec
from sft.setup.tokens import stop_ids
from sft.sharding.hosts import on_leader


class _ProblemReader(QuestionReader):
    """A question is a whole example, and needs no reference."""

    def __init__(self, split: ProblemSplit, renderer: Renderer, stops: Sequence[int]) -> None:
        super().__init__(split, renderer, stops)
        self.split, self.samples, self._stop = split, SampleReader(renderer, stops), stops[0]

    def question(self, number: int, limit: int | None) -> Question:
        problem = self.split.problem(number)
        reference = self._renderer.tokenizer.encode(problem.reference or "", add_special_tokens=False)
        expected, has_tools = (
            self.samples.sample(problem, [self._stop]).answer.replies[1],
            problem.conversation.has_tools,
        )
        limit = limit or self.split.room(problem)
        return Question(
            list(problem.tokens), reference, expected, number, True, has_tools or bool(expected.calls), limit
        )

    def answer(self, question: Question, tokens: Sequence[int], stopped: bool = True) -> Answer:
        problem, ids = self.split.problem(question.example), [*tokens, self._stop] if stopped else list(tokens)
        answer = self.samples.sample(problem, ids).answer
        return answer._replace(counts_for_calls=question.counts_for_calls, row=problem.cells, tokens=ids)


class _KeptReward(OwnScore):
    """Reward functions take many answers at once, so the scorer calls them and keeps the values with each answer."""

    def __init__(self) -> None:
        super().__init__(REWARD, lambda answer, reference: None)


class HeldOutScorer(Scorer):
    """Its scores are `reward` and any `eval_metrics`."""

    rewards: Rewards
    progress: tuple[int, int] = 0, 1
    """The model's step and the run's last, for a reward's `trainer_state`."""
    _reader: _ProblemReader

    @classmethod
    def for_evals(cls, spec: RunSpec, data: Data, objects: Objects) -> "HeldOutScorer | None":
        config, split = spec.config, data.eval
        if not (spec.eval_shape and isinstance(split, ProblemSplit) and data.renderer):
            return None
        rewards = Rewards(config.reward, objects.rewards)
        rewards.check_columns(split.all_columns)
        if rewards.names and any(entry.rpartition(":")[2] == REWARD for entry in config.all_eval_metrics):
            raise UserError(f"eval_metrics: the name {REWARD} is taken. Give your function another.")
        reader = _ProblemReader(split, data.renderer, stop_ids(spec, data.renderer))
        known = find_scores(config.all_eval_metrics, objects.eval_metrics)

        def scores_of(set_name: str) -> dict[str, Score]:
            names = [entry.rpartition(":")[2] for entry in config.eval_metrics_of(set_name)]
            return ({REWARD: _KeptReward()} if rewards.names else {}) | {x: known[x] for x in names if x in known}

        most = config.eval_steps * spec.eval_shape.rows if config.eval_steps > 0 else None
        sets = {
            name: [reader.question(number, config.eval_max_new_tokens) for number in members[:most].tolist()]
            for name, members in split.members().items()
        }
        headline = next(name for name in sets if name not in split.apart)
        scorer = cls(spec, reader, sets, scores_of(headline), {name: scores_of(name) for name in split.apart})
        scorer.rewards = rewards
        return scorer

    @property
    def split(self) -> ProblemSplit:
        return self._reader.split

    def parts(self) -> dict[str, list[int]]:
        """By its prefix in the eval line, the numbers of the headline's questions and of each set's."""
        return {prefix: part.numbers for prefix, part in self._parts.items()}

    def finished_answers(
        self, model: Decoder, should_stop: Callable[[], bool], for_scores_only: bool = False
    ) -> dict[int, Answer]:
        answers = dict(sorted(super().finished_answers(model, should_stop, for_scores_only).items()))
        if not (self.rewards.names and answers):
            return answers
        problems = (self.split.problem(self.questions[number].example) for number in answers)
        samples = list(map(self._reader.samples.sample, problems, (list(x.tokens) for x in answers.values())))
        scored = Scored(*on_leader(lambda: self.rewards.score(samples, self.split.all_columns, *self.progress)))
        return {
            number: answer._replace(own_values={REWARD: scored.of_sample(index)})
            for index, (number, answer) in enumerate(answers.items())
        }

    def is_own(self, key: str) -> bool:
        """A reward is known to be high for a good answer, so it is not tried out."""
        return not is_value_of(key.rpartition("/")[2], REWARD) and super().is_own(key)

    def measured_names(self, wanted: str) -> list[str]:
        parts = [part_name(REWARD, name) for name in self.rewards.names if self.rewards.names[1:]]
        return super().measured_names(wanted) + [prefix + name for prefix in self._parts for name in parts]


def scorer_for_evals(spec: RunSpec, data: Data, objects: Objects) -> Scorer | None:
    return (HeldOutScorer if spec.config.samples else Scorer).for_evals(spec, data, objects)
