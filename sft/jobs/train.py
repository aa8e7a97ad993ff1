"""A training run, from its settings to its last checkpoint and its report. The cheapest checks come first."""

import contextlib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from sft.config.objects import Objects
from sft.config.units import GIB
from sft.data.batching.batches import UpdateSizes, train_batches
from sft.data.batching.epochs import Epochs
from sft.data.prepare import Data
from sft.data.split_inputs import check_files_exist
from sft.errors import Interrupted, UserError
from sft.hf.hub import current_commits
from sft.inference.held_out import scorer_for_evals
from sft.inference.scoring import Scorer, with_default_metrics
from sft.jobs import before_after, merge
from sft.jobs.on_policy import SampledBatches
from sft.metrics.clock import StepClock
from sft.metrics.own_scores import is_value_of
from sft.reporting.notebook import NotebookSink, is_in_notebook
from sft.reporting.page import REPORT_FILE
from sft.setup import identity, memory, resume, tuning
from sft.setup.batch_size import with_chosen_batch
from sft.setup.compilation import compilation_cache
from sft.setup.images import store_features, with_tile_inputs
from sft.setup.joining import train_joining
from sft.setup.lengths import with_room_for_stream
from sft.setup.load import check_checkpoint
from sft.setup.memory_advice import as_keys
from sft.setup.resolve import resolve, with_token_rows, with_weights
from sft.setup.reuse import Reuse, repositories_key
from sft.setup.run_spec import RunSpec
from sft.setup.settings import Settings
from sft.setup.stages import Stage
from sft.setup.tokens import read_data
from sft.setup.untrained import untrained_tokens
from sft.setup.weights import open_model
from sft.sharding.hosts import fail_together, gather, is_leader, on_leader, wait_for_all
from sft.storage.manifest import Manifest
from sft.storage.run_folder import RunFolder
from sft.storage.sharing import check_folder_is_shared
from sft.storage.stored import StoredRun, write_run
from sft.training.source import BatchSource, FixedBatches
from sft.training.stream import StreamedBatches
from sft.version import __version__

log = logging.getLogger(__name__)

FEW_UPDATES = 20


@dataclass(frozen=True)
class Attempt:
    """One attempt at a run, with everything decided and no weight read yet."""

    spec: RunSpec
    data: Data
    source: BatchSource
    scorer: Scorer | None
    settings: Mapping[str, Any]
    """The content of `config.yml`."""
    manifest: Manifest


def train(settings: Settings, objects: Objects, started: float, sweep: Reuse | None = None) -> Path:
    """Trains or resumes, and returns the run's location. `started` is the `time.perf_counter()` of the command.

    `sweep` is given for a trial, and has what the trials before it made.
    """
    run, spec, data, manifest = _find_run(settings, objects, sweep or Reuse())
    with fail_together():
        attempt = _plan_attempt(spec, data, objects, run, manifest)
    _check_hosts_agree(attempt)

    with compilation_cache(spec.config.jax_cache_dir), contextlib.ExitStack() as stack:
        on_leader(lambda: stack.enter_context(run.folder.locked()))
        if on_leader(lambda: _is_finished(run.folder, attempt)):
            log.info("This run is already finished, so nothing was changed. Change run_name to train again.")
            return run.folder.location
        if not sweep:
            on_leader(lambda: resume.name_near_match(run, attempt.settings, attempt.manifest))
        _run_attempt(attempt, run.folder, objects, started)
    wait_for_all("finished")
    return run.folder.location


def check(settings: Settings, objects: Objects, reuse: Reuse) -> None:
    """Refuses a run that cannot be laid out or will not fit, without reading its data."""
    stages = _find_stages(settings, reuse)
    _resolve_for(resume.find_runs(settings, stages)[0], settings, stages, objects, reuse)


def _find_run(settings: Settings, objects: Objects, reuse: Reuse) -> tuple[StoredRun, RunSpec, Data, Manifest]:
    """The command's run that has this data, or a new one; the data as it reads it; and the start of its manifest."""
    with fail_together():
        stages = _find_stages(settings, reuse)
        runs = resume.find_runs(settings, stages)
    for run in runs:
        with fail_together():
            spec, manifest = _resolve_for(run, settings, stages, objects, reuse)
            check_files_exist(spec.config, objects.data)
            check_checkpoint(spec.config, spec.base)
        check_folder_is_shared(run.folder, spec.config.base_output_directory)
        spec = _with_pinned_commits(spec)
        with fail_together():
            spec, data = read_data(spec, objects, run)
            now = manifest.updated(**identity.data_inputs(spec.config, data))
            is_passed_over = run is not runs[-1] and resume.has_other_data(run, identity.stored_settings(spec), now)
        # Hosts that disagree have different copies of the data, which `_check_hosts_agree` refuses.
        if not all(gather(is_passed_over)):
            if runs[1:] and run is runs[-1]:
                message = "The data has changed since %s, which is kept as it is. This is a new run, from step 0: %s."
                log.warning(message, runs[0].folder.location, run.folder.location.name)
            return run, spec, data, manifest
    raise AssertionError("The last run is never passed over.")


def _find_stages(settings: Settings, reuse: Reuse) -> dict[str, Stage]:
    return reuse.get("stages", repositories_key(settings.config), lambda: merge.find_stages(settings))


def _resolve_for(
    run: StoredRun, settings: Settings, stages: Mapping[str, Stage], objects: Objects, reuse: Reuse
) -> tuple[RunSpec, Manifest]:
    """The job as it continues `run`, and the first part of its manifest."""
    settings, records = merge.with_merged_models(settings, stages, run)
    settings = resume.continuing(settings, run)
    manifest = Manifest(
        version=__version__,
        migrated_from=run.manifest.migrated_from,
        given=dict(settings.given),
        revisions=resume.asked_revisions(settings, run),
        stages=records,
    )
    return resolve(settings, jax.devices(), objects=objects, run=run, reuse=reuse), manifest


def _with_pinned_commits(spec: RunSpec) -> RunSpec:
    """From here on the Hub's files come from one commit, whatever is pushed."""

    def find_commits() -> dict[str, str | None]:
        config = spec.config
        commits = current_commits(config, uses_tokenizer=config.dataset_type != "synthetic")
        if config.teacher:
            commits["teacher_revision"] = current_commits(config.teacher, uses_tokenizer=False).get("revision")
        return commits

    commits = on_leader(lambda: spec.reuse.get("commits", repositories_key(spec.config), find_commits))
    return replace(spec, settings=spec.settings.decide(commits))


def _plan_attempt(spec: RunSpec, data: Data, objects: Objects, run: StoredRun, manifest: Manifest) -> Attempt:
    # Before the user's functions are first called, which may change their state.
    digests = spec.reuse.get("metric digests", None, lambda: identity.metric_digests(spec.config, objects))
    manifest = manifest.updated(**digests)
    assert data.train
    if not run.last_step or run.settings.get("eval_metrics"):  # A run that began with no scores goes on so.
        spec = with_default_metrics(spec, data)
    spec = with_chosen_batch(spec, data.train, run)
    spec = _with_untrained_tokens(with_weights(spec), data)
    spec, data = with_tile_inputs(spec, data)
    assert data.train
    scorer = scorer_for_evals(spec, data, objects)
    _check_best_metric(spec, data, scorer)
    spec = _with_direction(_with_chosen_values(spec, data), scorer)
    epochs = Epochs(data.train)
    short_batches = _short_batches(run, spec, epochs)
    if data.stream:
        data = with_room_for_stream(spec, data)
        source = _streamed_batches(spec, data)
    elif spec.config.samples:
        source = SampledBatches(spec, data, objects)
    else:
        joining = train_joining(spec, data.train)
        batches = train_batches(epochs, spec.config, len(spec.devices), short_batches, joining)
        source = FixedBatches(batches, data.train, joining)
    _describe_updates(spec, data, source.steps)

    settings = identity.stored_settings(spec)
    decided = {key for key in identity.DECIDED_BY_DEVICES if getattr(spec.config, key) == "auto"}
    decided |= spec.settings.of_origin("automatic", "stored").keys()
    automatic = {key: value for key, value in settings.items() if key in decided}
    manifest = manifest.updated(**identity.inputs(spec, data), automatic=automatic, short_batches=short_batches)
    return Attempt(spec, data, source, scorer, settings, manifest)


def _streamed_batches(spec: RunSpec, data: Data) -> BatchSource:
    if spec.objective.prepared_inputs:
        raise UserError("The objective prepares inputs from all examples first, so leave streaming=true out.")
    return StreamedBatches(data, spec.config, len(spec.devices), spec.base.spec.vocab_size)


def _check_best_metric(spec: RunSpec, data: Data, scorer: Scorer | None) -> None:
    config, declared = spec.config, spec.objective.metrics
    if declared is None:
        return
    wanted, names = config.best_metric.removeprefix("eval/"), ["avg_loss", *declared]
    names += [] if config.samples else ["avg_perplexity"]
    names += [f"{part}/{name}" for part in (data.eval.sets if data.eval else ()) for name in names]
    if wanted not in names:
        names += scorer.measured_names(wanted) if scorer else [x.rpartition(":")[2] for x in config.eval_metrics]
    if wanted not in names:
        raise UserError(
            f"best_metric={config.best_metric} is not measured. Add it to eval_metrics, or use {', '.join(names)}."
        )


def _with_untrained_tokens(spec: RunSpec, data: Data) -> RunSpec:
    """New adapters also train the rows of special tokens that the base model never learned."""
    has_new_adapters = spec.config.lora.enable_lora and spec.job.token_rows is None and not spec.base.adapter
    if not (has_new_adapters and data.train and data.renderer):
        return spec
    rows = {*spec.options.token_rows, *untrained_tokens(spec.base, data.renderer, data.train.examples)}
    return with_token_rows(spec, tuple(sorted(rows)))


def _with_chosen_values(spec: RunSpec, data: Data) -> RunSpec:
    """Chooses the learning rate, the length and the eval interval, unless they are given or the run has its own."""
    assert data.train and spec.train_shape
    settings, rows = spec.settings, UpdateSizes.of(spec.config, len(spec.devices)).full
    keys = tuning.open_keys(spec.config, settings.of_origin("given", "stored"))
    epoch_updates, eval_updates = (len(split.rows) / rows if split else 0 for split in (data.train, data.eval))
    width = spec.base.spec.hidden_size
    chosen = tuning.choose(spec.config, keys, width, epoch_updates, eval_updates, data.has_long_rows)
    return replace(spec, settings=settings.decide(chosen))


def _with_direction(spec: RunSpec, scorer: Scorer | None) -> RunSpec:
    """Finds out whether a `best_metric` that is the user's own function should be high or low."""
    name = spec.config.best_metric.removeprefix("eval/")
    if spec.config.greater_is_better is not None or not scorer or not scorer.is_own(name):
        return spec
    is_greater_better = scorer.is_greater_better(name)
    log.info("By how it scores right and wrong answers, %s should be %s.", name, "high" if is_greater_better else "low")
    return replace(spec, settings=spec.settings.decide({"greater_is_better": is_greater_better}))


def _short_batches(run: StoredRun, spec: RunSpec, epochs: Epochs) -> list[tuple[int, int]]:
    """Where earlier attempts ended an epoch in mid-batch. A longer run goes on from the next row, and skips none."""
    if not run.has_checkpoints or spec.config.samples:  # Its last round of prompts is filled from the next epoch.
        return []
    short = run.manifest.short_batches
    sizes = UpdateSizes.of(spec.config, len(spec.devices), short)
    rows = sizes.total_rows(run.settings["steps"], run.settings["num_epoch"], epochs)
    step = sizes.updates_for(rows)
    lacking = sizes.rows_before(step) - rows
    return [*short, (step, lacking)] if lacking and step in run.folder.saved_steps() else short


def _describe_updates(spec: RunSpec, data: Data, updates: int) -> None:
    assert data.train and spec.train_shape
    config, rows = spec.config, UpdateSizes.of(spec.config, len(spec.devices)).full
    log.info("%s", data.train.describe_updates(config, len(spec.devices)))
    if data.eval and not config.evaluates:
        log.warning("eval_interval=-1, so the eval data is not used.")
    if not config.steps and updates < FEW_UPDATES:
        advice = f"num_epoch={math.ceil(FEW_UPDATES * rows / len(data.train.rows))} makes {FEW_UPDATES} or more"
        log.warning("The data makes only %d update(s), which teach a model little. %s.", updates, advice)
    keys = tuning.open_keys(config, spec.settings.given)
    if "per_device_batch_size" in spec.settings.origins.keys() - spec.settings.given.keys():
        keys.append("per_device_batch_size")
    if chosen := {key: getattr(config, key) for key in keys}:
        log.info("Chosen for this model and data: %s, which makes %d updates.", as_keys(chosen), updates)


def _check_hosts_agree(attempt: Attempt) -> None:
    """Each host builds the whole batch from its own copy of the data, so the copies must be equal."""
    gathered = gather([attempt.manifest.text(), attempt.source.steps])
    (first, steps), *others = ((Manifest.model_validate_json(text), count) for text, count in gathered)
    for host, (other, other_steps) in enumerate(others, 1):
        different = identity.input_differences(first, other)
        for name, ours, theirs in [("steps", steps, other_steps), ("eval data", first.eval_data, other.eval_data)]:
            if ours != theirs:
                different.append(f"{name}: {ours} -> {theirs}")
        if different:
            problem = f"Every host needs the same keys and files, but hosts 0 and {host} differ:"
            raise UserError("\n  ".join([problem, *different]))


def _is_finished(folder: RunFolder, attempt: Attempt) -> bool:
    # Read again, since another attempt may have held the lock meanwhile.
    return resume.is_finished(StoredRun.read(folder), attempt.settings, attempt.manifest, attempt.source.steps)


def _run_attempt(attempt: Attempt, folder: RunFolder, objects: Objects, started: float) -> None:
    spec = attempt.spec
    display = NotebookSink(attempt.source.steps, len(spec.devices)) if is_in_notebook() else None
    if isinstance(attempt.source, FixedBatches):
        store_features(spec, attempt.data, attempt.source.dataset)
    model = open_model(spec)
    on_leader(lambda: _start_folder(folder, attempt))

    from sft.jobs.loop import fit  # Imports Tunix, which takes seconds.

    status = "failed"
    with contextlib.closing(StepClock(origin=started)) as clock:
        try:
            status = fit(spec, model, attempt.data, attempt.source, folder, clock, display, attempt.scorer)
        except Interrupted:
            status = "interrupted"
            raise
        finally:
            _write_summary(folder, status, clock.split())
            if is_leader() and (lines := attempt.source.report()):
                folder.write("data.txt", "\n".join([attempt.data.report(spec.config, len(spec.devices)), *lines, ""]))
            before_after.write_report(folder)
    before_after.add_answers(folder, spec, attempt.data, model, attempt.scorer, objects.report_metrics)


def _start_folder(folder: RunFolder, attempt: Attempt) -> None:
    """Records this attempt's inputs in today's format, and removes what it outdates."""
    earlier, data = StoredRun.read(folder), attempt.data
    if resume.has_new_eval_data(earlier, attempt.settings, attempt.manifest):
        folder.discard_metrics(lambda line: "eval/avg_loss" in line)
    elif edited := resume.edited_metrics(earlier, attempt.manifest):
        folder.discard_scores(lambda name: any(is_value_of(name, score) for score in edited), earlier.last_step)
    if not earlier.manifest.model or identity.input_differences(earlier.manifest, attempt.manifest):
        folder.discard_arrays()  # An attempt that made no update may have prepared them with another model.
        folder.example_losses_file.unlink(missing_ok=True)  # Under new rules, examples may have other numbers.
    for outdated in ("summary.json", "answers.json", REPORT_FILE):
        (folder.path / outdated).unlink(missing_ok=True)
    # An attempt with no eval data leaves the digest of the evals that are in the metrics.
    manifest = attempt.manifest.updated(eval_data=attempt.manifest.eval_data or earlier.manifest.eval_data)
    write_run(folder, attempt.settings, manifest)
    folder.write("data.txt", data.report(attempt.spec.config, len(attempt.spec.devices)) + "\n")
    if data.renderer:
        digests = folder.write_tokenizer(data.renderer.tokenizer)
        write_run(folder, attempt.settings, manifest.updated(tokenizer_files=digests))


def _write_summary(folder: RunFolder, status: str, seconds: dict[str, float]) -> None:
    total, peak = sum(seconds.values()), memory.peak_memory()
    parts = ", ".join(f"{name.replace('_', ' ')} {value:.1f}" for name, value in seconds.items())
    log.info("%.1f s in all: %s. Peak memory %.1f GiB.", total, parts, peak / GIB)
    waited, busy = seconds["data_wait"], seconds["train"] + seconds["eval"]
    if waited > 0.1 * (waited + busy):
        share = 100 * waited / (waited + busy)
        log.warning("The device waited for data %.0f%% of the time. Try a larger batch.", share)
    if is_leader():
        summary = {"status": status, "wall_seconds": total, "seconds": seconds, "peak_memory_bytes": peak}
        folder.write_json("summary.json", summary)
