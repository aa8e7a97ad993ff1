"""Several runs, best first, with how they scored and the keys in which they differ."""

import itertools
import json
import logging
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sft.config.load import FIELDS
from sft.config.schema import PROCESS_KEYS, DataKeys, ModelKeys
from sft.errors import UserError, printable
from sft.metrics.best import Ranking
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)

UNCOMPARED_KEYS = {"run_name", "base_output_directory", "hf_access_token", *PROCESS_KEYS}
# Two runs that agree in these, and have other tokens, were given other versions of the data.
READING_KEYS = {*ModelKeys.model_fields, *DataKeys.model_fields, "eval_steps"}
READING_KEYS -= {"init_weights_seed", "data_shuffle_seed", "attention", "remat_policy"}
READING_KEYS -= {"dtype", "cpu_matmul_dtype", "weight_dtype"}
LONGEST_VALUE, LONGEST_LABEL = 40, 60


@dataclass(frozen=True)
class Standing:
    """One run's line of the table."""

    run: StoredRun
    status: str
    ranking: Ranking
    best_line: dict[str, Any]
    """The eval line of the best step. Empty if there is none."""
    last_values: dict[str, Any]
    """The latest value of each metric."""
    drift: float | None
    keys: dict[str, Any]
    """Its values of the keys that differ among the runs."""
    keys_as_text: str = ""

    @classmethod
    def of(cls, run: StoredRun) -> "Standing":
        lines, summary, ranking = run.folder.metrics(), run.folder.read_log("summary.json"), Ranking.of(run.settings)
        scored = {line["step"]: line for line in lines if math.isfinite(line.get(ranking.key, math.nan))}
        best_line = scored.get(ranking.best_step(scored.values()), {})
        last_values = {key: value for line in lines for key, value in line.items()}
        return cls(run, summary.get("status", "unfinished"), ranking, best_line, last_values, summary.get("drift"), {})

    @property
    def name(self) -> str:
        return self.run.folder.location.name

    @property
    def best(self) -> float | None:
        return self.best_line.get(self.ranking.key)

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, "best": self.best, "keys": self.keys}


@dataclass(frozen=True)
class Table:
    """The standings as text, for a terminal or a page. A row's first cell is its run's name."""

    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *map(printable, self.notes)])


def rank(folders: Iterable[RunFolder]) -> list[Standing]:
    """Best first among the runs of each `best_metric`, from the commonest one. A damaged run is left out."""
    found = []
    for folder in folders:
        try:
            found.append(Standing.of(StoredRun.read(folder)))
        except UserError as error:
            log.warning("%s is left out: %s", folder.location.name, error)
    counts = Counter(_criterion(standing.ranking) for standing in found if standing.best_line)

    def place(standing: Standing) -> tuple[Any, ...]:
        if standing.best is None:
            return True, standing.status == "failed", standing.last_values.get("learning/loss", math.inf)
        criterion, sign = _criterion(standing.ranking), -1 if standing.ranking.is_high_better else 1
        # Runs that only got worse all have their best at step 0, so their last value decides.
        last = math.inf if standing.status == "failed" else sign * standing.last_values[standing.ranking.key]
        return False, -counts[criterion], criterion, sign * standing.best, last

    found.sort(key=place)
    keys = _differing_keys([standing.run for standing in found])
    return [
        replace(standing, keys=own, keys_as_text=text)
        for standing, own, text in zip(found, keys, _keys_as_text(keys), strict=True)
    ]


def table(standings: Sequence[Standing]) -> Table:
    """A column that no run has a value in is left out."""
    scored = [standing for standing in standings if standing.best_line]
    criteria = list(dict.fromkeys(standing.ranking.metric for standing in scored))
    named = [entry.rpartition(":")[2] for x in scored for entry in x.run.settings.get("eval_metrics", ())]
    columns: dict[str, list[Any]] = {"run": [x.name for x in standings], "status": [x.status for x in standings]}
    for metric in [*criteria, "avg_loss", *named]:
        columns[f"eval/{metric}"] = [x.best_line.get(f"eval/{metric}") for x in standings]
    columns["at step"] = [f"{x.best_line['step']}/{x.last_values['step']}" if x.best_line else None for x in standings]
    columns["last train loss"] = [None if x.best_line else x.last_values.get("learning/loss") for x in standings]
    columns["drift"] = [x.drift for x in standings]
    columns["what differs"] = [x.keys_as_text or None for x in standings]
    columns = {title: cells for title, cells in columns.items() if any(cell is not None for cell in cells)}
    rows = [[_cell(value) for value in row] for row in zip(*columns.values(), strict=True)]

    notes = ["No run has an eval, so none is known to be better. Set eval_file or eval_holdout_fraction."]
    if scored:
        notes = [f"Best first, by {', then by '.join(criteria)}. A run's scores are those of its best step."]
    if len({x.run.manifest.eval_data for x in scored} - {None}) > 1:
        notes.append("The runs were not all scored on the same eval tokens, so their scores may not be comparable.")
    return Table(list(columns), rows, notes)


def labels(standings: Sequence[Standing]) -> dict[RunFolder, str]:
    """What to call each run. A default name ends in a hash, so the keys say more, if they are few and tell it apart."""
    names, texts = Counter(x.name for x in standings), Counter(x.keys_as_text for x in standings)

    def label(standing: Standing) -> str:
        name, text = standing.name, standing.keys_as_text
        if re.search(r"-[0-9a-f]{6}(-\d+)?$", name) and 0 < len(text) <= LONGEST_LABEL and texts[text] == 1:
            return text
        return name if names[name] == 1 else str(standing.run.folder.location)

    return {standing.run.folder: label(standing) for standing in standings}


def _criterion(ranking: Ranking) -> tuple[str, bool]:
    return ranking.metric, ranking.is_high_better


def _differing_keys(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """For each run. A value that was chosen for every run follows from the others, and is left out."""
    values = [{key: _value(run, key) for key in FIELDS if key not in UNCOMPARED_KEYS} for run in runs]
    names = [
        key
        for key in FIELDS
        if key not in UNCOMPARED_KEYS
        and any(own[key] != values[0][key] for own in values)
        and not all(key in run.manifest.automatic and key not in run.manifest.given for run in runs)
    ]
    for own, run in zip(values, runs, strict=True):
        is_read = own["dataset_type"] != "synthetic"
        own["train_data"] = _short_digest(run.manifest.data.tokens) if is_read and run.manifest.data else None
        own["eval_data"] = _short_digest(run.manifest.eval_data) if is_read else None
    alike = [(a, b) for a, b in itertools.combinations(values, 2) if all(a.get(x) == b.get(x) for x in READING_KEYS)]
    names += [key for key in ("train_data", "eval_data") if any(len({a[key], b[key]} - {None}) > 1 for a, b in alike)]
    return [{key: own[key] for key in names} for own in values]


def _value(run: StoredRun, key: str) -> Any:
    """A key that is newer than the run has its default."""
    value = run.settings.get(key, FIELDS[key].default)
    return list(value) if isinstance(value, tuple) else value


def _short_digest(description: str | None) -> str | None:
    found = re.search("[0-9a-f]{16}", description or "")
    return found[0][:6] if found else None


def _keys_as_text(keys: Sequence[dict[str, Any]]) -> list[str]:
    """Each run's keys as on a command line, but for those that it leaves unset."""
    words: list[list[str]] = [[] for _ in keys]
    for key in keys[0] if keys else ():
        texts = {number: _as_text(own[key]) for number, own in enumerate(keys) if own[key] not in (None, [])}
        for number, text in zip(texts, _shortened(list(texts.values())), strict=True):
            words[number].append(f"{key}={shlex.quote(text) if ' ' in text else text}")
    return [" ".join(own) for own in words]


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return " ".join(value.split())
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _shortened(texts: list[str]) -> list[str]:
    """Long texts, such as paths and prompts, lose the words that all begin with, and then their ends."""
    if max(map(len, texts), default=0) <= LONGEST_VALUE:
        return texts
    shared = re.sub(r"[^ /]*$", "", os.path.commonprefix(texts)) if len(set(texts)) > 1 else ""
    texts = [f"…{text.removeprefix(shared)}" if len(shared) > 1 else text for text in texts]
    return [text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 1]}…" for text in texts]


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else f"{value:.4g}"
