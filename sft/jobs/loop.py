"""The training loop, put together: the optimizer, the compiled steps, the logger and the callbacks under Tunix."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import grain
import jax
import optax
from flax import linen as nn
from flax import nnx

from sft.adapters.hooks import Hooks
from sft.adapters.loop import SftTrainer
from sft.adapters.model import TunixMaxTextAdapter
from sft.config.schema import Config
from sft.data.batching.batches import Batch, eval_batches, lengths_in
from sft.data.batching.joining import Joining
from sft.data.batching.split import Split
from sft.data.prepare import Data
from sft.errors import Diverged, Interrupted, RunFailed, UserError
from sft.inference.held_out import HeldOutScorer
from sft.inference.scoring import Scorer
from sft.jobs.on_policy import HeldOutEval
from sft.jobs.preparation import Prepared, prepare_objective
from sft.metrics.best import Ranking
from sft.metrics.chips import peak_for_mfu
from sft.metrics.clock import StepClock
from sft.metrics.example_losses import ExampleLossSink
from sft.metrics.logger import BufferedLogger
from sft.metrics.sinks import ConsoleSink, Guarded, JsonlSink, Line, Sink, TensorBoardSink, WandbSink
from sft.models.decoder import Decoder
from sft.models.flops import FlopCount
from sft.process import StopSignal
from sft.setup.joining import eval_joining
from sft.setup.remat_choice import remat_policy_at
from sft.setup.reuse import eval_step_key, train_step_key
from sft.setup.run_spec import RunSpec
from sft.setup.weights import open_teacher
from sft.sharding.hosts import MaxOverHosts, fail_together, is_leader, on_leader, stop_if_signalled
from sft.storage import checkpoints
from sft.storage.run_folder import RunFolder
from sft.training.callbacks import Callback, Checkpointing, Evaluation, Profiler, Stopping
from sft.training.feed import TrainFeed, placer
from sft.training.optimizer import create_optimizer, learning_rate_schedule, sharded_optimizer
from sft.training.source import BatchSource, FixedBatches, Start
from sft.training.steps import EvalStep, Steps, TrainStep

log = logging.getLogger(__name__)


def fit(
    spec: RunSpec,
    decoder: Decoder,
    data: Data,
    source: BatchSource,
    folder: RunFolder,
    clock: StepClock,
    display: Sink | None,
    scorer: Scorer | None,
) -> str:
    """Trains from the newest checkpoint. Returns the status of a run that is complete, and raises for any other."""
    config, layout, last_step = spec.config, spec.train_layout, source.steps
    prepared = prepare_objective(spec, data, source, lambda: decoder, folder)
    model = TunixMaxTextAdapter(decoder, open_teacher(spec))
    schedule = learning_rate_schedule(config, last_step)
    with jax.set_mesh(layout.mesh), nn.logical_axis_rules(layout.rules):
        updater = create_optimizer(config, schedule, spec.job.own_optimizer)
        optimizer = sharded_optimizer(model, updater, spec.offloads_optimizer)
        state = {"model": nnx.state(decoder, decoder.trainable), "optimizer": nnx.state(optimizer)}
        source.before_restoring(model)
        first_step = checkpoints.resume(folder.checkpoints, state)
        if config.enable_checkpointing:
            at_once = _checkpoints_at_once(config, last_step - first_step)
            on_leader(lambda: checkpoints.check_room(folder.checkpoints, state, at_once))
        lengths = source.row_lengths(first_step)
        place = placer(layout, spec.objective.inputs, prepared["train"])
        start = Start(first_step, checkpoints.source_state(folder.checkpoints, first_step), decoder, place)
        with clock.part("compile"):
            steps = _compile(spec, model, optimizer, schedule, lengths, source.joining, data.eval)

        with StopSignal() as signal, _open_logger(spec, data, source, folder, first_step, display, scorer) as logger:
            add_scores = _scoring(spec, model, scorer, last_step, (0, last_step) if config.report_prompts else ())

            def score(step: int) -> None:
                add_scores(step, logger, clock, stopping.should_stop_eval)

            def before_step(batch: Batch) -> None:
                if batch.is_last:
                    evaluation.last_step = trainer.train_steps + 1
                microbatches, _, length = batch.tokens.ids.shape
                if (microbatches, length) not in steps.train.programs:
                    logger.flush()
                    log.info("Compiling for rows of %d tokens.", length)
                    with clock.part("compile"):
                        steps.train.compile(microbatches, length, remat_policy_at(spec, length))

            feed = TrainFeed(source.batches(start), first_step, clock, logger, source.samples, before_step)
            interval = config.eval_interval if config.evaluates else None
            evaluation = Evaluation(logger, interval, last_step, score, Ranking.of(spec.settings.values()))
            stopping = Stopping(evaluation, config, signal, MaxOverHosts(layout.mesh))
            callbacks: list[Callback] = [evaluation, stopping]
            if config.enable_checkpointing:
                hosts = MaxOverHosts(layout.mesh)
                callbacks.append(
                    Checkpointing(config, folder, state, feed.state_at, steps.train, evaluation, clock, hosts)
                )
            if config.profiler and is_leader():
                first = min(first_step + config.skip_first_n_steps_for_profiler, last_step - 1)
                callbacks.append(Profiler(range(first, first + config.profiler_steps), folder.tensorboard, state))
            feeds = feed, _eval_feed(spec, data.eval, prepared["eval"])
            flops, on_leads = FlopCount.of(decoder, model.teacher), scorer and scorer.drafts.add
            hooks = Hooks(clock, logger, flops, *feeds, stopping.should_stop_eval, on_leads)
            trainer = SftTrainer(model, optimizer, steps, hooks, callbacks, first_step, skip_sharding_optimizer=True)
            clock.end_startup()
            trainer.run()

    if failure := logger.not_finite:
        where = data.eval.examples.where if data.eval and failure.in_eval else source.where
        raise Diverged(f"{failure.describe(where)} {checkpoints.what_is_kept(folder)}", folder.location)
    if feed.failure:
        kind = UserError if isinstance(feed.failure, UserError) else RunFailed
        raise kind(f"{feed.failure} {checkpoints.what_is_kept(folder)}") from feed.failure
    if (status := stopping.status(trainer.train_steps)) == "interrupted":
        raise Interrupted(f"Stopped. {checkpoints.what_is_kept(folder)}", stopping.signal_number)
    return status


class Evaluated(NamedTuple):
    line: Line
    losses: dict[int, float]
    """By example. Empty if the objective does not give them."""


def evaluate_once(
    spec: RunSpec,
    decoder: Decoder,
    split: Split,
    scorer: Scorer | None,
    prepared: Prepared,
    step: int,
    keeps_answers: bool = False,
) -> Evaluated:
    """One eval pass over the weights of `step`, through the same trainer, clock and logger as in training."""
    assert spec.eval_shape
    model = TunixMaxTextAdapter(decoder, open_teacher(spec))
    console = ConsoleSink(0, 0, len(spec.devices), spec.objective.unit)
    with spec.train_layout.active(), contextlib.closing(StepClock()) as clock, contextlib.closing(console):
        logger = BufferedLogger([console], len(spec.devices), has_scores=bool(scorer), apart_sets=split.apart)
        steps = Steps(None, _eval_step(spec, model, split))
        batches, on_leads = _eval_feed(spec, split, prepared), scorer and scorer.drafts.add
        hooks = Hooks(clock, logger, FlopCount.of(decoder), None, batches, stop_if_signalled, on_leads)
        SftTrainer(model, None, steps, hooks, first_step=step, skip_sharding_optimizer=True).evaluate()
        logger.flush()
        add_scores = _scoring(spec, model, scorer, max(step, 1), [step] if keeps_answers else [])
        add_scores(step, logger, clock, stop_if_signalled)
    if logger.not_finite:
        raise RunFailed(logger.not_finite.describe(split.examples.where))
    return Evaluated(logger.evals[step], logger.eval_losses)


def _scoring(
    spec: RunSpec, model: TunixMaxTextAdapter, scorer: Scorer | None, last_step: int, shown_steps: Collection[int]
) -> Callable[..., None]:
    """What follows an eval's loss pass. A run that samples has no such pass, and only answers.

    The answers of `shown_steps` are read afterwards, so they must be whole.
    """
    if isinstance(scorer, HeldOutScorer):
        return HeldOutEval(spec, scorer, model, last_step).run
    return functools.partial(_score, scorer, model.base, shown_steps)


def _score(
    scorer: Scorer | None,
    model: Decoder,
    shown_steps: Collection[int],
    step: int,
    logger: BufferedLogger,
    clock: StepClock,
    should_stop: Callable[[], bool],
) -> None:
    """Hands the step's `eval_metrics` to the logger, unless a signal or a NaN cuts the eval short."""
    if scorer is None:
        return
    logger.flush()
    if step not in logger.unscored:
        scorer.drafts.clear()
        return
    started, for_scores_only = time.perf_counter(), step not in shown_steps
    with clock.part("eval"):
        answers = scorer.answers(model, should_stop, for_scores_only)
        if len(answers) == len(scorer.questions):
            logger.add_scores(step, scorer.line(step, answers, for_scores_only), time.perf_counter() - started)


def _compile(
    spec: RunSpec,
    model: TunixMaxTextAdapter,
    optimizer: nnx.Optimizer,
    schedule: optax.Schedule,
    lengths: list[int],
    joining: Joining | None,
    eval: Split | None,
) -> Steps:
    assert spec.train_shape
    log.info("Compiling.")
    # A ready-made optimizer has a learning rate of its own, which cannot be logged.
    logged = schedule if spec.job.own_optimizer is None or callable(spec.job.own_optimizer) else None
    remat_policies = {joining.length if joining else length: remat_policy_at(spec, length) for length in lengths}
    layout, shape = spec.train_layout, spec.train_shape.joined(joining)
    key = train_step_key(spec.config), spec.options, shape, spec.offloads_optimizer
    # The user's own optimizer has the schedule compiled into it.
    programs = None if callable(spec.job.own_optimizer) else spec.reuse.get("train step", key, dict)
    return Steps(
        TrainStep(model, spec.objective, optimizer, logged, layout, shape, remat_policies, programs),
        _eval_step(spec, model, eval),
    )


def _eval_step(spec: RunSpec, model: TunixMaxTextAdapter, split: Split | None) -> EvalStep | None:
    if split and spec.eval_shape and not spec.config.samples:
        joining, batches = eval_joining(spec, split), eval_batches(split, spec.eval_shape.rows, spec.config.eval_steps)
        lengths = [joining.length] if joining else lengths_in(batches, split)
        shape = spec.eval_shape._replace(shares=split.packing.shares).joined(joining)
        programs = spec.reuse.get("eval step", (eval_step_key(spec.config), spec.options, shape), dict)
        return EvalStep(model, spec.objective, spec.eval_layout, shape, lengths, programs)


def _checkpoints_at_once(config: Config, steps_left: int) -> int:
    """The most that may be on the disk: those that are kept, the best, and one that is being written."""
    period = config.checkpoint_period
    if config.evaluates:
        period = min(period, config.eval_interval or 1)
    saves = steps_left // period + 1 if steps_left > 0 else 0
    return min(saves, config.max_num_checkpoints_to_keep + 2)


def _eval_feed(spec: RunSpec, split: Split | None, prepared: Prepared) -> grain.MapDataset[Batch] | None:
    if split and spec.eval_shape and not spec.config.samples:
        batches = eval_batches(split, spec.eval_shape.rows, spec.config.eval_steps, eval_joining(spec, split))
        return batches.map(placer(spec.eval_layout, spec.objective.inputs, prepared))


@contextlib.contextmanager
def _open_logger(
    spec: RunSpec,
    data: Data,
    source: BatchSource,
    folder: RunFolder,
    first_step: int,
    display: Sink | None,
    scorer: Scorer | None,
) -> Iterator[BufferedLogger]:
    """A logger whose sinks continue from the metrics of `first_step`. Only the leader writes files."""
    config, devices = spec.config, len(spec.devices)
    on_leader(lambda: folder.rewind_metrics(first_step))
    history, sinks = folder.metrics_up_to(first_step), list[Sink]()
    with contextlib.ExitStack() as stack:

        def add(sink: Sink) -> None:
            sinks.append(stack.enter_context(contextlib.closing(sink)))
            sink.begin(history)

        with fail_together():
            if display:
                add(Guarded(display, "the notebook"))
            if is_leader():
                add(JsonlSink(folder.metrics_file))
                add(Guarded(TensorBoardSink(folder.tensorboard), folder.tensorboard))
                add(Guarded(ConsoleSink(first_step, source.steps, devices, spec.objective.unit), "the terminal"))
            if is_leader() and isinstance(source, FixedBatches):  # Only its numbers are those of `data.train`.
                add(ExampleLossSink(folder.example_losses_file, first_step))
            if is_leader() and config.enable_wandb:
                wandb = WandbSink(folder.path, config.wandb_project_name, config.model_dump(mode="json"))
                add(Guarded(wandb, "Weights & Biases"))
        peak = peak_for_mfu(spec.devices[0].device_kind, spec.options.dtype)
        yield BufferedLogger(sinks, devices, peak, history, bool(scorer), data.eval.apart if data.eval else ())
