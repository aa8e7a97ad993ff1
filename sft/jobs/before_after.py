"""The end of a run: the report, with the base and tuned models' answers to a few prompts. Errors here only warn."""

import functools
import gc
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from sft.config.objects import Metric
from sft.data.prepare import Data
from sft.errors import RunFailed
from sft.inference.scoring import Scorer
from sft.metrics.answers import Answer
from sft.metrics.scores import Score, counted_by, measure, own_score
from sft.metrics.tool_calls import TOOL_CALLS, judge
from sft.models.decoder import Decoder
from sft.reporting import page
from sft.setup.run_spec import RunSpec
from sft.setup.weights import free_trained, load_base
from sft.sharding.hosts import is_leader
from sft.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

SIDES = ("before", "after")


def write_report(folder: RunFolder) -> None:
    try:
        if is_leader():
            folder.write(page.REPORT_FILE, page.report([folder]))
    except Exception as error:  # noqa: BLE001 (it must not hide how the run ended)
        log.warning("The report could not be written, and sft.report can try again: %r", error)


def add_answers(
    folder: RunFolder, spec: RunSpec, data: Data, tuned: Decoder, scorer: Scorer | None, metrics: Mapping[str, Metric]
) -> None:
    """Frees the weights of `tuned`, to make room for the base. `scorer` is that of the run's evals, if it had one."""
    started = time.perf_counter()
    try:
        answers = _answers(spec, data, tuned, scorer, metrics)
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 (logged here, and noted in the report)
        log.warning("The run is finished, but the report gets no answers: %r", error)
        answers = {"notes": [f"Generating the answers ended with {error!r}."]}
    if not is_leader():
        return
    summary, seconds = folder.read_log("summary.json"), time.perf_counter() - started
    summary["seconds"]["report"] = seconds
    summary["wall_seconds"] += seconds
    try:
        folder.write_json("answers.json", answers)
        folder.write_json("summary.json", summary)
    except OSError as error:
        log.warning("The run is finished, but the answers for its report could not be stored: %s", error)
    write_report(folder)


def _answers(
    spec: RunSpec, data: Data, tuned: Decoder, eval_scorer: Scorer | None, metrics: Mapping[str, Metric]
) -> dict[str, Any]:
    """The content of `answers.json`."""
    config = spec.config
    if not config.report_prompts:
        return {"notes": ["No answers were generated, since report_prompts=0."]}
    if not (data.eval and data.renderer):
        return {"notes": ["There is no eval data with prompts to answer."]}
    if not (scorer := eval_scorer or Scorer.for_report(spec, data)):
        limit = f"report_max_new_tokens={config.report_max_new_tokens}"
        return {"notes": [f"No eval example has a prompt, and a supervised reply that ends within {limit}."]}
    log.info("Answering eval prompts for the report. The run itself is complete, so Ctrl-C skips only this.")
    gc.collect()  # Frees the optimizer's state, which the trainer's reference cycles still hold.

    # The clocks of several processes would run out at different tokens, and leave some waiting.
    seconds = math.inf if eval_scorer or jax.process_count() > 1 else config.report_seconds
    # The evals have the answers already, unless this attempt began after them.
    latest = [answers for step, answers in scorer.answered.items() if step]
    after = latest[0] if latest else scorer.answers(tuned, _timer(seconds))
    free_trained(tuned)
    before = scorer.answered.get(0) or scorer.answers(load_base(spec), _timer(seconds))

    prompts = [data.renderer.decode(question.prompt) for question in scorer.questions]
    result = _compare(prompts, before, after, scorer.scores, metrics)
    if (count := len(result["examples"])) < len(prompts):
        limit = f"report_seconds={config.report_seconds:g}"
        result["notes"].append(f"Only {count} of {len(prompts)} prompts were answered within {limit}.")
    return result


def _timer(seconds: float) -> Callable[[], bool]:
    """Tells whether `seconds` have passed since it was first asked, which is after compiling."""
    deadline = functools.cache(lambda: time.perf_counter() + seconds)
    return lambda: deadline() < time.perf_counter()


def _compare(
    prompts: list[str],
    before: list[Answer],
    after: list[Answer],
    scores: Mapping[str, Score],
    metrics: Mapping[str, Metric],
) -> dict[str, Any]:
    """`scores` are `eval_metrics`, and `metrics` the user's further ones for the report, which each answer shows."""
    pairs, notes = list(zip(before, after, strict=False)), []
    examples = [_example(prompt, *pair) for prompt, pair in zip(prompts, pairs, strict=False)]
    of_text = [(example, pair) for example, pair in zip(examples, pairs, strict=True) if pair[1].counts_for_text]
    means = {}
    for name, metric in metrics.items():
        try:
            values = [[own_score(name, metric)([answer]) for answer in pair] for _, pair in of_text]
        except RunFailed as error:  # The user's own code must not cost them the answers.
            notes.append(str(error))
            log.warning("%s", error, exc_info=True)
            continue
        for (example, _), (base_value, tuned_value) in zip(of_text, values, strict=True):
            example["before"][name], example["after"][name] = base_value, tuned_value
    for name in ("exact_match", "stopped_by_itself", *metrics):
        if of_text and name in of_text[0][0]["after"]:
            means[name] = {side: statistics.fmean(example[side][name] for example, _ in of_text) for side in SIDES}
    for example, answer in zip(examples, after, strict=False):
        own = [score([answer]) for name, score in scores.items() if counted_by(name, [answer])]
        example["score"] = min(own, default=example["after"]["exact_match"])
    base_values, tuned_values = measure(scores, before), measure(scores, after)
    means |= {name: {"before": base_values[name], "after": value} for name, value in tuned_values.items()}
    return {"scores": means, "examples": examples, "scored_as_text": len(of_text), "notes": notes}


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
