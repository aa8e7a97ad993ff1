"""Learning from the model's own replies: the batch source and the eval of GRPO and of on-policy distillation."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from sft.config.objects import Objects
from sft.data.batching.batches import GROUP_INPUTS, Batch, Tokens, UpdateSizes
from sft.data.batching.epochs import Epochs
from sft.data.batching.groups import Group, GroupLayout, by_target, row_lengths
from sft.data.prepare import Data
from sft.data.problem_split import ProblemSplit
from sft.errors import RunFailed
from sft.inference.held_out import HeldOutScorer
from sft.inference.samples import SampleReader, draw
from sft.inference.sampling import Sampling
from sft.inference.sequence import Request
from sft.metrics.clock import StepClock
from sft.metrics.logger import BufferedLogger
from sft.metrics.rewards import REWARD, Rewards, Scored, advantages, mean_reward
from sft.metrics.sinks import Line
from sft.models.kernels.attention import SPLASH_MULTIPLE
from sft.setup.run_spec import RunSpec
from sft.setup.tokens import stop_ids
from sft.sharding.hosts import on_leader
from sft.training.objectives.base import Model
from sft.training.objectives.reference import forward_step
from sft.training.source import BatchSource, Start

log = logging.getLogger(__name__)

# A run ends after this many rounds of sampling in a row in which no group's rewards differ: from its start, or later.
TIED_AT_START, TIED_LATER = 25, 100
# What a microbatch costs besides its tokens, in tokens a device. An accelerator needs many to be busy.
CPU_OVERHEAD, ACCELERATOR_OVERHEAD = 64, 2048


class Round(NamedTuple):
    """The samples of one round, which `rl.num_iterations` updates learn from. All of it is JSON data."""

    replies: list[list[int]]
    rewards: list[float | None]
    """Empty without a reward."""
    metrics: dict[str, float]
    log_probs: list[list[float]] | None = None
    """For several updates: those of the replies that are learned from, under the weights that sampled them."""


class SampledBatches(BatchSource):
    """Each round samples a group of replies to each of an update's prompts, from the newest weights.

    A round's prompts and random numbers follow from its number. So the state is only the count of tied rounds, and the
    samples of a round that has updates left.
    """

    samples = True

    def __init__(self, spec: RunSpec, data: Data, objects: Objects) -> None:
        assert isinstance(data.train, ProblemSplit) and data.renderer
        config = spec.config
        self._spec, self._split, self._rl, self._epochs = spec, data.train, config.rl, Epochs(data.train)
        self._sizes, self._layout = UpdateSizes.of(config, len(spec.devices)), group_layout(spec, data.train)
        rounds = self._sizes.updates_for(self._epochs.rows_in(config.num_epoch))
        self.steps = config.steps or rounds * self._rl.num_iterations
        self._rewards, self._stops = Rewards(config.reward, objects.rewards), stop_ids(spec, data.renderer)
        self._rewards.check_columns(data.train.all_columns)
        self._reader = SampleReader(data.renderer, self._stops)
        self._digest = f"{self._rewards.digest()} {self._rl}"

    def row_lengths(self, step: int) -> list[int]:
        return []

    def where(self, example: int) -> str:
        return self._split.examples.where(example)

    def before_restoring(self, model: Model) -> None:
        objective, layout = self._spec.objective, self._spec.train_layout
        self._log_probs = forward_step(model, layout, objective.log_probs)
        if self._rewards.names and self._rl.grpo_beta:
            self._reference_log_probs = forward_step(_frozen_copy(model), layout, objective.log_probs)

    def batches(self, start: Start) -> Generator[Batch]:
        state, uses = start.state or {}, self._rl.num_iterations
        # Another reward or temperature may tell replies apart, and so gets a new count.
        tied = state["tied"] if state.get("digest") == self._digest else 0
        has_learned, batch = state.get("has_learned", False), None
        drawn = Round(*state["round"]) if state.get("round") else None
        for step in range(start.step, self.steps):
            started, numbers = time.perf_counter(), self._prompts(step // uses)
            if step % uses == 0 or drawn is None:
                drawn, batch = self._sample(start, step, numbers), None
                tied = tied + 1 if drawn.metrics.get("learning/tied_groups") == 1 else 0
                has_learned |= not tied
                if tied >= TIED_AT_START and not has_learned:
                    raise RunFailed(f"{self._why_tied(tied, drawn)} So nothing was learned. {self._advice(drawn)}")
            if batch is None:
                batch, drawn = self._batch(numbers, drawn)
                batch = start.place(batch)
            is_last = tied >= TIED_LATER
            if is_last or (step + 1 == self.steps and not has_learned):
                ending = "Training ends here" if is_last else "So nothing was learned"
                log.warning("%s %s. %s", self._why_tied(tied, drawn), ending, self._advice(drawn))
            state = {"digest": self._digest, "tied": 0 if is_last else tied, "has_learned": has_learned}
            state["round"] = list(drawn) if (step + 1) % uses else None
            metrics = drawn.metrics | {"perf/sampling_seconds": time.perf_counter() - started}
            yield replace(batch, source_state=state, metrics=metrics, is_last=is_last)

    def _prompts(self, round: int) -> list[int]:
        return [int(self._epochs[row][0]) for row in range(*map(self._sizes.rows_before, (round, round + 1)))]

    def _sample(self, start: Start, step: int, numbers: list[int]) -> Round:
        rl, seed = self._rl, self._spec.config.data_shuffle_seed
        problems = [self._split.problem(number) for number in numbers for _ in range(rl.num_generations)]
        first = self._sizes.rows_before(step // rl.num_iterations) * rl.num_generations
        requests = [
            Request(n, x.tokens, Sampling(self._split.room(x), rl.temperature, seed=seed), stream=(first + n) % 2**32)
            for n, x in enumerate(problems)
        ]
        replies = draw(self._spec, start.model, self._stops, requests)
        metrics = {
            "learning/reply_length": statistics.fmean(map(len, replies)),
            "learning/cut_replies": statistics.fmean(not self._reader.has_stopped(ids) for ids in replies),
        }
        if not self._rewards.names:
            return Round(replies, [], metrics)

        def score() -> Scored:
            samples = list(map(self._reader.sample, problems, replies))
            return self._rewards.score(samples, self._split.all_columns, step, self.steps)

        # A reward may be costly or random, so one host calls it.
        scored = Scored(*on_leader(score))
        deviations = [advantages(group)[1] for group in _in_groups(scored.rewards, len(numbers))]
        metrics = {f"learning/{name}": value for name, value in scored.means().items()} | metrics
        metrics["learning/reward_std"] = statistics.fmean(deviations)
        metrics["learning/tied_groups"] = statistics.fmean(not deviation for deviation in deviations)
        return Round(replies, scored.rewards, metrics)

    def _batch(self, numbers: list[int], drawn: Round) -> tuple[Batch, Round]:
        """The round's batch on the host, and the round with its `log_probs`."""
        replies = _in_groups(drawn.replies, len(numbers))
        groups = [Group(n, self._split.problem(n).tokens, x) for n, x in zip(numbers, replies, strict=True)]
        if not drawn.rewards:
            return self._layout.batch(groups), drawn
        of_groups = [advantages(rewards)[0] for rewards in _in_groups(drawn.rewards, len(numbers))]
        # A group with equal rewards has no gradient but the KL term's.
        kept = [index for index, values in enumerate(of_groups) if values.any() or self._rl.grpo_beta]
        batch = self._layout.batch([groups[index] for index in kept])
        of_replies = [value for index in kept for value in of_groups[index]]

        inputs = {name: np.zeros(batch.tokens.ids.shape, np.float32) for name in GROUP_INPUTS}
        inputs["positive_advantages"] = by_target(batch, [max(x, 0) for x in of_replies], adds=True)
        inputs["negative_advantages"] = by_target(batch, [min(x, 0) for x in of_replies], adds=True)
        inputs["left_out_tokens"][0, 0, 0] = sum(map(len, drawn.replies)) - sum(map(len, batch.target_places))
        if self._rl.num_iterations > 1:
            if drawn.log_probs is None:
                drawn = drawn._replace(log_probs=[x.tolist() for x in _of_replies(self._log_probs, batch)])
            inputs["sampled_log_probs"] = by_target(batch, drawn.log_probs or [], adds=False)
        if self._rl.grpo_beta:
            inputs["reference_log_probs"] = by_target(batch, _of_replies(self._reference_log_probs, batch), adds=False)
        return replace(batch, tokens=batch.tokens._replace(loss_inputs=inputs), examples=np.array(numbers)), drawn

    def _why_tied(self, rounds: int, drawn: Round) -> str:
        latest = f"lately {mean_reward(drawn.rewards):.4g}" if set(drawn.rewards) != {None} else "lately None"
        return (
            f"In {rounds * self._rl.num_iterations} updates in a row, all replies to a prompt had equal rewards "
            f"({latest}), and GRPO learns only from their differences."
        )

    def _advice(self, drawn: Round) -> str:
        groups = _in_groups(drawn.replies, len(drawn.replies) // self._rl.num_generations)
        if drawn.metrics["learning/cut_replies"] > 0.5:
            return "Most replies were cut off: raise rl.max_new_tokens. `sft sample keep=all` shows them with rewards."
        if all(reply == group[0] for group in groups for reply in group):
            return "The replies themselves were the same: raise rl.temperature, or use harder prompts."
        return (
            "If all are wrong, first train on some right answers, or give a reward for a part of the task. If all are "
            "right, use harder prompts. `sft sample keep=all` shows replies with their rewards."
        )


class HeldOutEval:
    """Gives the eval line. Its loss is minus the mean reward, or the teacher's KL over the answers' tokens."""

    def __init__(self, spec: RunSpec, scorer: HeldOutScorer, model: Model, last_step: int) -> None:
        self._last_step = last_step
        self._scorer, self._model, self._layout = scorer, model, group_layout(spec, scorer.split)
        self._loss = forward_step(model, spec.train_layout, lambda *inputs: spec.objective.loss(*inputs)[0])

    def run(self, step: int, logger: BufferedLogger, clock: StepClock, should_stop: Callable[[], bool]) -> None:
        """Writes the eval line of `step`, unless a signal or a NaN comes first."""
        logger.flush()
        with clock.part("eval"):
            if not logger.not_finite and (line := self._line(step, should_stop)):
                logger.write_eval(step, line)

    def _line(self, step: int, should_stop: Callable[[], bool]) -> Line | None:
        started, scorer = time.perf_counter(), self._scorer
        scorer.progress = step, self._last_step
        answers = scorer.answers(self._model.base, should_stop)
        if len(answers) < len(scorer.questions):
            return None
        line = scorer.line(step, answers)
        for prefix, numbers in scorer.parts().items():
            if scorer.rewards.names:
                loss, weight = 0.0 - line.setdefault(f"eval/{prefix}{REWARD}", 0.0), len(numbers)
            else:
                loss, weight = self._mean_loss(
                    [Group(0, scorer.questions[n].prompt, [list(answers[n].tokens)]) for n in numbers]
                )
            line |= {f"eval/{prefix}avg_loss": loss, f"eval/{prefix}total_weights": weight}
        return line | {"eval/seconds": time.perf_counter() - started}

    def _mean_loss(self, groups: Sequence[Group]) -> tuple[float, int]:
        tokens = self._layout.batch(groups).tokens
        weight = int(tokens.weights.sum())
        if not math.isfinite(total := sum(self._loss(part).item() for part in _microbatches(tokens))):
            raise RunFailed(f"The eval loss is {total}.")
        return total / weight, weight


def group_layout(spec: RunSpec, split: ProblemSplit) -> GroupLayout:
    layout, config = spec.train_layout, spec.config
    return GroupLayout(
        lengths=row_lengths(SPLASH_MULTIPLE * layout.ways("activation_length"), split.longest_row),
        rows=layout.ways("activation_batch"),
        # Of several microbatches, a step skips the empty ones. A GPU cannot, so it gets no more than it needs.
        least_microbatches=spec.train_shape.microbatches if spec.train_shape and layout.platform != "gpu" else 1,
        overhead=CPU_OVERHEAD if layout.platform == "cpu" else ACCELERATOR_OVERHEAD,
        shares=config.shares_prefixes,
        packs=config.packing,
    )


def _frozen_copy(model: Any) -> Any:
    """The model as it is now. It shares all weights that do not train."""
    copy = nnx.clone(model)
    for _, _, variable in copy.base.parameters(copy.base.trainable):
        variable.set_raw_value(jnp.copy(variable.get_raw_value()))
    return copy


def _in_groups(values: list[Any], count: int) -> list[list[Any]]:
    size = len(values) // count
    return [values[start : start + size] for start in range(0, len(values), size)]


def _microbatches(tokens: Tokens) -> Iterator[Tokens]:
    """Each one that is not empty, as a batch of its own."""
    for index in np.flatnonzero(tokens.segment_ids.any(axis=(1, 2))):
        yield tokens.map(lambda x, index=index: x[index : index + 1])


def _of_replies(log_probs: Callable[[Tokens], np.ndarray], batch: Batch) -> list[np.ndarray]:
    found = np.array([log_probs(part) for part in _microbatches(batch.tokens)]).ravel()
    return [found[places] for places in batch.target_places]
