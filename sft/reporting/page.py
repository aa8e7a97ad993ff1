"""What the report says, read from run folders alone."""

import os
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sft.config.load import FIELDS, defaults_for
from sft.config.units import GIB
from sft.metrics.answers import Answer
from sft.metrics.best import Ranking, is_loss, is_score
from sft.metrics.scores import class_scores
from sft.rendering.images import ImageFile
from sft.reporting import comparison, render
from sft.reporting.charts import chart, loss_chart
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun

REPORT_FILE = "report.html"
CHARTS = [
    ("Train reward", "learning/reward", False),
    ("Groups with equal rewards", "learning/tied_groups", False),
    ("Tokens in a sampled reply", "learning/reply_length", False),
    ("Replies cut off", "learning/cut_replies", False),
    ("Train loss", "learning/loss", True),
    ("Eval loss", "eval/avg_loss", True),
    ("Learning rate", "learning/current_learning_rate", False),
    ("Gradient norm", "learning/grad_norm", True),
    ("Tokens a second, each device", "perf/per_device_tokens_per_sec", False),
]
# Of the automatic values, those that a reader would want to know.
TUNED_KEYS = ("learning_rate", "num_epoch", "eval_interval")
CHOSEN_KEYS = (*TUNED_KEYS, "greater_is_better", "dtype", "cpu_matmul_dtype", "weight_dtype", "remat_policy")
LONGEST_LABEL, MOST_CONFUSIONS, SHORTEST_OPENING = 80, 10, 200

# The report shows fewer answers than this, the worst first.
MOST_WITH_THUMBNAILS = 40
Table = list[tuple[str, list[str]]]


@dataclass(frozen=True)
class RunRecord:
    name: str
    lines: list[dict[str, Any]]
    settings: dict[str, Any]
    summary: dict[str, Any]
    answers: dict[str, Any]
    audit: list[str]
    chosen: dict[str, Any]
    """The values of the keys that the user left open."""

    @classmethod
    def of(cls, folder: RunFolder, name: str | None = None) -> "RunRecord":
        audit, stored = folder.path / "data.txt", StoredRun.read(folder)
        training, automatic = stored.manifest.training, stored.manifest.automatic
        return cls(
            name or folder.path.name,
            folder.metrics(),
            stored.settings
            | {"optimizer": training.optimizer if training else stored.settings.get("opt_type", "adamw")},
            folder.read_log("summary.json"),
            folder.read_log("answers.json"),
            audit.read_text(encoding="utf-8", errors="replace").splitlines() if audit.exists() else [],
            {key: value for key, value in automatic.items() if key in CHOSEN_KEYS},
        )

    def column(self, key: str) -> list[Any]:
        return [line[key] for line in self.lines if key in line]

    def verdict(self) -> str:
        evals = [(line["eval/avg_loss"], line["step"]) for line in self.lines if "eval/avg_loss" in line]
        if len(evals) < 2:
            hint = "" if evals else " Set eval_file, or eval_holdout_fraction=0.05."
            return f"There are no two evals to compare, so nothing shows whether the model got better.{hint}"
        (first, _), (last, _), (best, lowest_at) = evals[0], evals[-1], min(evals)
        text = f"Eval loss {'fell' if last < first else 'did not fall: it went'} from {first:.4g} to {last:.4g}."
        if self.settings.get("reward"):  # Its eval loss is minus the reward.
            text = f"The held-out reward {'rose' if last < first else 'did not rise: it went'} "
            text += f"from {0 - first:.4g} to {0 - last:.4g}."
        ranking = Ranking.of(self.settings)
        key = ranking.key
        if key != "eval/avg_loss" and (scores := {x["step"]: x[key] for x in self.lines if key in x}):
            step = ranking.best_step(self.lines)
            return f"{text} By {key[5:]}, the best step is {step} ({scores[step]:.4g})."
        if lowest_at and last > 1.02 * best > 0:
            text += f" It was lowest at step {lowest_at} ({best:.4g}), so later steps probably overfit. Use step=best."
        return text

    def figures(self) -> dict[str, str]:
        found = {"Status": self.summary.get("status", "running, or killed").replace("_", " ")}
        if losses := self.column("learning/loss"):
            speed = statistics.median([x for x in self.column("perf/per_device_tokens_per_sec") if x] or [0])
            found["Steps"] = f"{len(losses):,}"
            found["Tokens"] = f"{sum(self.column('perf/tokens')):,}"
            if counted := [line for line in self.lines if line.get("perf/computed_tokens")]:
                tokens, computed = (sum(x[key] for x in counted) for key in ("perf/tokens", "perf/computed_tokens"))
                found["Examples an update"] = f"{statistics.fmean(self.column('perf/examples')):,.0f}"
                found["Saved by shared prefixes"] = f"{1 - computed / tokens:.0%} of the tokens"
            found["Train loss"] = f"{losses[0]:.4g} → {losses[-1]:.4g}"
            found["Tokens/s a device"] = f"{speed:,.0f}"
        if self.summary:
            found["Peak memory"] = f"{self.summary['peak_memory_bytes'] / GIB:.1f} GiB"
        for name, score in self.answers.get("scores", {}).items():
            found[name.replace("_", " ").capitalize()] = " → ".join(
                self._score(name, score[side]) for side in ("before", "after")
            )
        if "drift" in self.summary:
            found["Drift"] = f"{self.summary['drift']:.3g}"
        return found

    def labels(self) -> dict[str, Any] | None:
        """If the references are a few short texts that recur: each one's scores, worst first, and the confusions."""
        answers = [_tuned_answer(x) for x in self.answers.get("examples", []) if "reference_calls" not in x]
        scores = sorted(class_scores(answers), key=lambda score: (score.f1, score.label))
        if not 1 < len(scores) <= len(answers) / 2 or max(len(score.label) for score in scores) > LONGEST_LABEL:
            return None
        confusions = Counter((x.expected, x.prediction[:LONGEST_LABEL]) for x in answers if x.prediction != x.expected)
        return {"scores": scores, "confusions": confusions.most_common(MOST_CONFUSIONS)}

    def calls(self) -> list[dict[str, Any]]:
        """The turns in which the reference or an answer has a call, with those that are still wrong first."""
        scored = [x for x in self.answers.get("examples", []) if "reference_calls" in x]
        turns = [
            x for x in scored if x["reference_calls"] or not (x["before"]["tool_calls"] and x["after"]["tool_calls"])
        ]
        return sorted(turns, key=lambda x: (x["after"]["tool_calls"], x["before"]["tool_calls"]))

    def _score(self, name: str, value: float | None) -> str:
        if value is None:  # The user's function skipped every answer.
            return "none"
        count = self.answers.get("scored_as_text", len(self.answers["examples"]))
        return f"{round(value * count)}/{count}" if name in ("exact_match", "stopped_by_itself") else f"{value:.3g}"


def _tuned_answer(example: dict[str, Any]) -> Answer:
    """An earlier release stored no parsed content."""
    after, reference = example["after"], example.get("reference_content", example["reference"])
    return Answer(after.get("content", after["text"]), reference, after["stopped_by_itself"])


def add_images(examples: list[dict[str, Any]], images: Sequence[Sequence[ImageFile]]) -> dict[str, str]:
    """Gives each of `answers.json`'s examples its images. Returns the thumbnails that a page may show, by digest."""
    pairs = list(zip(examples, images, strict=False))
    for example, own in pairs:
        example["images"] = [{"name": image.name, "digest": image.digest} for image in own]
    worst = sorted(pairs, key=lambda pair: pair[0]["score"])[:MOST_WITH_THUMBNAILS]
    return {image.digest: image.thumbnail() for image in dict.fromkeys(x for _, own in worst for x in own)}


def report(folders: Sequence[RunFolder]) -> str:
    standings = comparison.rank(folders) if folders[1:] else []
    labels = comparison.labels(standings)
    runs = [RunRecord.of(folder, labels.get(folder)) for folder in folders]
    ranking = standings and (comparison.table(standings), [folders.index(x.run.folder) for x in standings])
    keys = dict.fromkeys(key for run in runs for line in run.lines for key in line)
    scores = [(f"Eval {key[5:].replace('_', ' ')}", key, is_loss(key)) for key in keys if is_score(key)]
    charts = [
        chart(title, [(run.lines, key) for run in runs], may_be_log) for title, key, may_be_log in scores + CHARTS
    ]
    return render("page", runs, _figures(runs), list(filter(None, charts)), _settings(runs), _examples(runs), ranking)


def summary(folder: RunFolder) -> str:
    """The part of the report that suits a notebook cell."""
    run = RunRecord.of(folder)
    return render("summary", run, loss_chart(run.lines), _examples([run]), folder.location / REPORT_FILE)


def _figures(runs: list[RunRecord]) -> Table:
    found = [run.figures() for run in runs]
    return [(name, [each.get(name, "") for each in found]) for name in dict.fromkeys(n for f in found for n in f)]


def _settings(runs: list[RunRecord]) -> Table:
    """The keys in which some run differs from the default. The default is the last column."""

    def show(value: Any) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return "unset" if value in (None, (), []) else f"{value:g}" if isinstance(value, float) else str(value)

    def default(run: RunRecord, key: str) -> Any:
        # A revision is the commit that a branch stood for.
        return run.settings.get(key) if key.endswith("revision") else run.chosen.get(key, defaults[run.name][key])

    defaults = {
        run.name: defaults_for(run.settings) | {"optimizer": run.settings.get("opt_type", "adamw")} for run in runs
    }
    plain, rows = defaults[runs[0].name], []
    for key in [key for key in [*FIELDS, "optimizer"] if key not in ("run_name", "base_output_directory")]:
        values = [show(run.settings.get(key, plain[key])) for run in runs]
        if len(set(values)) > 1 or any(x != show(default(run, key)) for run, x in zip(runs, values, strict=True)):
            unset = "chosen for the run" if key in TUNED_KEYS else show(plain[key])
            rows.append(
                (key, [*(textwrap.shorten(x, 200, placeholder=" …") if " " in x else x for x in values), unset])
            )
    return rows


def _examples(runs: list[RunRecord]) -> dict[str, Any]:
    """Each prompt once, the worst answered first, with the answers of every run that was asked it."""
    score: dict[tuple[str, ...], float] = {}
    grouped: dict[tuple[str, ...], list[Any]] = {}
    thumbnails = {digest: jpeg for run in runs for digest, jpeg in run.answers.get("thumbnails", {}).items()}
    for colour, run in enumerate(runs):
        for example in run.answers.get("examples", []):
            digests = [image["digest"] for image in example.get("images", ())]
            answers = grouped.setdefault(key := (example["prompt"], example["reference"], *digests), [])
            score[key] = score.get(key, 0) + example.get("score", example["after"]["exact_match"])
            if all(other["answer"] != example["before"] for other in answers if other["colour"] is None):
                label = "Before" if not answers else f"Before {run.name}"
                answers.append({"label": label, "colour": None, "answer": example["before"]})
            answers.append({"label": run.name if runs[1:] else "After", "colour": colour, "answer": example["after"]})
    # The whole lines that all prompts begin with, such as a system prompt, are shown once.
    opening = os.path.commonprefix([key[0] for key in grouped]).rpartition("\n")[0] if len(grouped) > 1 else ""
    opening = opening + "\n" if len(opening) >= SHORTEST_OPENING else ""
    rows = [
        {"prompt": key[0][len(opening) :], "reference": key[1], "answers": grouped[key]}
        | {"thumbnails": [thumbnails[digest] for digest in key[2:] if digest in thumbnails]}
        for key in sorted(grouped, key=score.__getitem__)
    ]
    return {"opening": opening, "rows": rows}
