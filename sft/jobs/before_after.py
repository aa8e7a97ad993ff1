"""The end of a run: the report, with its suspect rows, its drift, and answers before and after. Errors only warn."""

import gc
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sft.config.objects import Metric
from sft.data.prepare import Data
from sft.errors import RunFailed
from sft.inference.drift import GENERAL_PROMPTS, GeneralPrompts
from sft.inference.scoring import Scorer
from sft.inference.time_budget import TimeBudget
from sft.jobs.suspect_rows import SuspectRows
from sft.metrics.answers import Answer
from sft.metrics.own_scores import OwnScore
from sft.metrics.scores import Score, measure, with_own_values
from sft.metrics.tool_calls import TOOL_CALLS, judge
from sft.models.decoder import Decoder
from sft.rendering.images import shown_images
from sft.rendering.renderer import Renderer
from sft.reporting import page
from sft.setup.run_spec import RunSpec
from sft.setup.weights import load_base
from sft.sharding.hosts import is_leader
from sft.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

SIDES = ("before", "after")
# The general prompts come first, and may take this share of each model's `report_seconds`.
GENERAL_SHARE = 0.5
MOST_DRIFTED = 4


def write_report(folder: RunFolder) -> None:
    try:
        if is_leader():
            folder.write(page.REPORT_FILE, page.report([folder]))
    except Exception as error:  # noqa: BLE001 (it must not hide how the run ended)
        log.warning("The report could not be written, and sft.report can try again: %r", error)


def add_answers(
    folder: RunFolder, spec: RunSpec, data: Data, tuned: Decoder, scorer: Scorer | None, metrics: Mapping[str, Metric]
) -> None:
    """`scorer` is that of the run's evals, if it had one, and `metrics` are the user's further ones for the report."""
    started = time.perf_counter()
    answers: dict[str, Any] = {"notes": []}
    try:
        _fill(answers, folder, spec, data, tuned, scorer, metrics)
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 (logged here, and noted in the report)
        log.warning("The run is finished, but the report lacks some answers: %r", error)
        answers["notes"].append(f"Generating the answers ended with {error!r}.")
    if not is_leader():
        return
    summary, seconds = folder.read_log("summary.json"), time.perf_counter() - started
    summary["seconds"]["report"] = seconds
    summary["wall_seconds"] += seconds
    if "drift" in answers.get("forgetting", {}):
        summary["drift"] = answers["forgetting"]["drift"]
    try:
        folder.write_json("answers.json", answers)
        folder.write_json("summary.json", summary)
    except OSError as error:
        log.warning("The run is finished, but the answers for its report could not be stored: %s", error)
    write_report(folder)


def _fill(
    answers: dict[str, Any],
    folder: RunFolder,
    spec: RunSpec,
    data: Data,
    tuned: Decoder,
    scorer: Scorer | None,
    metrics: Mapping[str, Metric],
) -> None:
    """Adds the parts of `answers.json` one by one, so that an error keeps those before it."""
    if not (data.train and data.renderer):
        answers["notes"].append("Random tokens have no prompts to answer.")
        return
    suspects = SuspectRows(spec, data.train, data.renderer, folder)
    answers["suspects"] = suspects.content
    if not spec.config.report_prompts:
        answers["notes"].append("No answers were generated and no drift was measured, since report_prompts=0.")
        return
    log.info("Answering prompts for the report. The run itself is complete, so Ctrl-C skips only this.")
    gc.collect()  # Frees the optimizer's state, which the trainer's reference cycles still hold.
    # The base shares the frozen weights, and its others fit in the room that their gradients took.
    models = {"before": load_base(spec), "after": tuned}
    budgets = {side: TimeBudget(spec.config.report_seconds) for side in SIDES}
    answers["forgetting"] = _forgetting(spec, data.renderer, models, budgets)
    answers |= _eval_answers(spec, data, models, budgets, scorer and scorer.headline(), metrics)
    with budgets["after"].spending() as should_stop:
        suspects.answer(tuned, should_stop)


def _forgetting(
    spec: RunSpec, renderer: Renderer, models: Mapping[str, Decoder], budgets: Mapping[str, TimeBudget]
) -> dict[str, Any]:
    """The drift, and the general prompts, those that drifted most first. The tuned model answers only those."""
    prompts, limit = GeneralPrompts(spec, renderer), f"report_seconds={spec.config.report_seconds:g}"
    with budgets["before"].spending(GENERAL_SHARE) as should_stop:
        before = prompts.answers(models["before"], range(len(GENERAL_PROMPTS)), should_stop)
    if len(before) < len(GENERAL_PROMPTS):
        return {"notes": [f"No drift was measured, since {limit} leaves too little time for the general prompts."]}
    drift, of_each = prompts.drift(models["before"], models["after"], before)
    ranked = sorted(before, key=lambda number: (-of_each[number], number))
    with budgets["after"].spending(GENERAL_SHARE) as should_stop:
        after = prompts.answers(models["after"], ranked[:MOST_DRIFTED], should_stop)

    examples, notes = [], []
    for number in ranked:
        examples.append({"prompt": GENERAL_PROMPTS[number], "drift": of_each[number]})
        for side, answers in zip(SIDES, (before, after), strict=True):
            if answer := answers.get(number):
                examples[-1][side] = renderer.decode(answer.tokens) + ("" if answer.finish_reason == "stop" else "…")
    if not all(answer.finish_reason for answer in before.values()):
        notes.append(f"{limit} cut the base model's answers short, so this drift may not compare with another run's.")
    return {"drift": drift, "examples": examples, "notes": notes}


def _eval_answers(
    spec: RunSpec,
    data: Data,
    models: Mapping[str, Decoder],
    budgets: Mapping[str, TimeBudget],
    eval_scorer: Scorer | None,
    metrics: Mapping[str, Metric],
) -> dict[str, Any]:
    """Both models' answers to eval prompts, and their scores."""
    config, own = spec.config, {name: OwnScore(name, metric) for name, metric in metrics.items()}
    if not (data.eval and data.renderer):
        return {"notes": ["There is no eval data with prompts to answer."]}
    if not (scorer := eval_scorer or Scorer.for_report(spec, data, own.values())):
        limit = f"report_max_new_tokens={config.report_max_new_tokens}"
        return {"notes": [f"No eval example has a prompt, and a supervised reply that ends within {limit}."]}

    # The evals have the answers already, unless this attempt began after them.
    answers = {"after" if step else "before": found for step, found in scorer.answered.items()}
    for side in [side for side in SIDES if side not in answers]:
        with budgets[side].spending() as should_stop:
            answers[side] = scorer.answers(models[side]) if eval_scorer else scorer.answers(models[side], should_stop)

    prompts = [data.renderer.decode(question.prompt) for question in scorer.questions]
    result = _compare(prompts, answers["before"], answers["after"], scorer.scores, own)
    if data.eval.examples.tiles:
        images = [shown_images(question.prompt, data.eval.examples.tiles) for question in scorer.questions]
        result["thumbnails"] = page.add_images(result["examples"], images)
    if (count := len(result["examples"])) < len(prompts):
        limit = f"report_seconds={config.report_seconds:g}"
        result["notes"].append(f"Only {count} of {len(prompts)} prompts were answered within {limit}.")
    return result


def _compare(
    prompts: list[str],
    before: list[Answer],
    after: list[Answer],
    scores: Mapping[str, Score],
    metrics: Mapping[str, OwnScore],
) -> dict[str, Any]:
    """`scores` are `eval_metrics`, and `metrics` the user's further ones for the report, which each answer shows."""
    pairs = [[with_own_values(scores, answer) for answer in pair] for pair in zip(before, after, strict=False)]
    examples = [_example(prompt, *pair) for prompt, pair in zip(prompts, pairs, strict=False)]
    of_text = [(example, pair) for example, pair in zip(examples, pairs, strict=True) if pair[1].counts_for_text]
    names, notes = {"exact_match": None, "stopped_by_itself": None}, []
    if not any(answer.reference for answer in after):  # A reward may need only prompts.
        del names["exact_match"]
    for metric in metrics.values():
        try:
            values = [[metric.values(answer._replace(own_values={})) for answer in pair] for _, pair in of_text]
        except RunFailed as error:  # The user's own code must not cost them the answers.
            notes.append(str(error))
            log.warning("%s", error, exc_info=True)
            continue
        for (example, _), of_sides in zip(of_text, values, strict=True):
            for side, given in zip(SIDES, of_sides, strict=True):
                example[side] |= given
                names |= dict.fromkeys(given)
    for example, (_, answer) in zip(examples, pairs, strict=True):
        own = [value for name, value in measure(scores, [answer]).items() if name in scores]
        example["score"] = min(own, default=example["after"]["exact_match"])

    means: dict[str, dict[str, float | None]] = defaultdict(lambda: dict.fromkeys(SIDES))
    for index, side in enumerate(SIDES):
        for name in names:
            if given := [example[side][name] for example, _ in of_text if name in example[side]]:
                means[name][side] = statistics.fmean(given)
        for name, value in measure(scores, [pair[index] for pair in pairs]).items():
            means[name][side] = value
    return {"scores": dict(means), "examples": examples, "scored_as_text": len(of_text), "notes": notes}


def _example(prompt: str, before: Answer, after: Answer) -> dict[str, Any]:
    """`content` is a reply without its reasoning, its calls and its template's markup."""
    expected = after.replies[1]
    example: dict[str, Any] = {"prompt": prompt, "reference": after.reference, "reference_content": expected.content}
    if after.counts_for_calls:
        example["reference_calls"] = list(map(str, expected.calls))
    for side, answer in zip(SIDES, (before, after), strict=True):
        reply, is_equal = answer.replies[0], answer.prediction == answer.expected
        example[side] = {"text": answer.text, "content": reply.content}
        example[side] |= {"exact_match": is_equal, "stopped_by_itself": answer.stopped}
        if answer.counts_for_calls:
            verdict = judge(answer)
            example[side] |= {"calls": list(map(str, reply.calls)), "verdict": verdict, TOOL_CALLS: verdict.is_right}
    return example
