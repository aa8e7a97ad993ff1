"""Run folders: one, several, and their report."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

from sft.api.model import Messages, Model, predict_once, sample_once, take_keys
from sft.config.schema import SAMPLING_KEYS, Step
from sft.config.urls import bucket_url
from sft.errors import UserError
from sft.exporters.request import Request
from sft.jobs import launch
from sft.metrics.best import Ranking
from sft.reporting import comparison, page
from sft.storage import listing, remote
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)


class Run:
    """A run folder. `finetune` and `open_run` return one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = StoredRun.open(path).folder

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return page.summary(self._folder)

    @property
    def _stored(self) -> StoredRun:
        return StoredRun.read(self._folder)

    @property
    def path(self) -> Path:
        return self._folder.location

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return self._folder.metrics()

    @property
    def summary(self) -> dict[str, Any]:
        """How the latest attempt ended, where its time went, its peak memory and its `drift`. Empty while it runs."""
        return self._folder.read_log("summary.json")

    @property
    def answers(self) -> dict[str, Any]:
        """The report's `scores`, `examples`, `suspects`, `forgetting` and `notes`. Empty until the run has finished."""
        return self._folder.read_log("answers.json")

    @property
    def best_step(self) -> int | None:
        """The step that is best by `best_metric`, which `step="best"` picks. None if nothing was evaluated."""
        return Ranking.of(self._stored.settings).best_step(self.metrics)

    @property
    def best_metric(self) -> str:
        return Ranking.of(self._stored.settings).metric

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Writes the report, by default to `report.html` in the run's folder, and returns its path."""
        return write_report(self, output=output)

    def evaluate(self, *, step: Step = None, **keys: Any) -> dict[str, float]:
        """The `eval/*` values of a checkpoint: see `load` for `step`, and `Model.evaluate` for `keys`."""
        return launch.evaluate(self._stored, step, keys)

    @overload
    def generate(self, prompt: Any, *, n: int, **keys: Any) -> list[Any]: ...
    @overload
    def generate(self, prompt: str, **keys: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[Messages], **keys: Any) -> list[str]: ...
    @overload
    def generate(self, prompt: Any, **keys: Any) -> Any: ...
    def generate(self, prompt: Any, *, step: Step = None, **keys: Any) -> Any:
        """As `Model.generate`, with the checkpoint of `step` loaded for this call alone."""
        options = take_keys(keys, (*SAMPLING_KEYS, "tools", "input_column"))
        return Model(launch.open_model(self._stored, step, keys), keys).generate(prompt, **options)

    def predict(self, input_file: Any, output: str | os.PathLike[str], *, step: Step = None, **keys: Any) -> int:
        """As `Model.predict`, with the checkpoint of `step` loaded for this call alone, on all hosts of the job."""
        return predict_once(self._stored, step, input_file, output, keys)

    def sample(self, input_file: Any, output: str | os.PathLike[str], *, step: Step = None, **keys: Any) -> int:
        """As `Model.sample`, with the checkpoint of `step` loaded for this call alone, on all hosts of the job."""
        return sample_once(self._stored, step, input_file, output, keys)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        merge: bool = True,
        step: Step = None,
        weight_dtype: str | None = None,
        overwrite: bool = False,
        format: str | None = None,
        quantization: str | None = None,
        scan_layers: bool = True,
        hub_repo: str | None = None,
        hub_private: bool = True,
        **keys: Any,
    ) -> float | None:
        """Writes a checkpoint as a Hugging Face model, a PEFT adapter (`merge=False`), or in `format` gguf or maxtext.

        `path` may be `gs://`, and `hub_repo` also uploads it. Returns how far the logits of the export, read back, are
        from the run's; None if one layer is too large for a device.
        """
        request = Request.of(format, merge, weight_dtype, quantization, scan_layers)
        done = launch.export(self._stored, step, os.fspath(path), request, keys, overwrite, hub_repo, hub_private)
        for note in done.notes:
            log.info("%s", note)
        return done.gap


class Runs(Sequence[Run]):
    """Several runs, best first, which print as a table. `list_runs` and `run_sweep` return one."""

    def __init__(self, folders: Iterable[RunFolder], report_name: str = page.REPORT_FILE) -> None:
        self._standings, self._report_name = comparison.rank(folders), report_name

    def __len__(self) -> int:
        return len(self._standings)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return Run(self._folders[index].location)

    def __repr__(self) -> str:
        return str(comparison.table(self._standings))

    @property
    def _folders(self) -> list[RunFolder]:
        return [standing.run.folder for standing in self._standings]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Each run's `name`, `status`, `best` (the value of its `best_metric`) and `keys` (those that differ)."""
        return [standing.as_json() for standing in self._standings]

    @property
    def report_path(self) -> Path:
        """Where `report` writes by default, and where a sweep has written: beside the runs' folders."""
        return self._folders[0].location.parent / self._report_name

    def report(self, output: str | os.PathLike[str] | None = None) -> Path:
        """Writes one page for all the runs, and returns its path."""
        return _write_page(self._folders, os.fspath(output or self.report_path))


def list_runs(base_output_directory: str | os.PathLike[str] = "runs") -> Runs:
    """The runs in a folder, which may be `gs://`."""
    parent = os.fspath(base_output_directory)
    runs = Runs(listing.runs_in(parent))
    if not runs:
        raise UserError(f"{parent} holds no runs. Set base_output_directory to the folder that the run folders are in.")
    return runs


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder."""
    return Run(path)


def load(run_or_model: Run | str | os.PathLike[str], *, step: Step = None, **keys: Any) -> Model:
    """Loads a run's checkpoint, an export, an adapter or a base model, and keeps it in memory.

    Args:
        run_or_model: A `Run`, or anything that `finetune` takes as `model`.
        step: For a run, the checkpoint: a number, "best" or "last". Unset: the best if the run stopped early or was
            given a `best_metric`, and otherwise the last.
        **keys: The model and sharding keys of `sft train --help`, and `system`.
    """
    if isinstance(run_or_model, Run) or "model" in keys:  # Beside a run, `model` says where its base has moved.
        run = run_or_model._stored if isinstance(run_or_model, Run) else StoredRun.open(run_or_model)
    else:
        run, keys = None, {"model": run_or_model, **keys}
    model = launch.open_model(run, step, keys)
    model.load()
    return Model(model, keys)


def write_report(*runs: Run | str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Writes one HTML page for a run, or for several side by side, and returns its path.

    A folder of runs stands for all of them, best first. Without `output`, the page is `report.html` in the one folder
    that is given, or in the working directory for several.
    """
    if not runs:
        raise UserError("Give at least one run.")
    found = [_run_folders(os.fspath(run.path if isinstance(run, Run) else run)) for run in runs]
    folders = [folder for _, inside in found for folder in inside]
    return _write_page(folders, os.fspath(output or (Path() if found[1:] else found[0][0]) / page.REPORT_FILE))


def _run_folders(location: str) -> tuple[Path, list[RunFolder]]:
    """The path of a run or of a folder of runs, and the runs that it stands for."""
    if listing.is_run(location):
        folder = Run(location)._folder
        return folder.location, [folder]
    folders = Runs(listing.runs_in(location))._folders
    if not folders:
        raise UserError(f"{location} is not a run folder, as it has no config.yml, and it holds no runs either.")
    return folders[0].location.parent, folders


def _write_page(folders: Sequence[RunFolder], location: str) -> Path:
    url, text = bucket_url("output", location), page.report(folders)
    try:
        path = remote.request(lambda: remote.open_url(url)) if url else Path(location).expanduser()
        path = path / page.REPORT_FILE if remote.request(path.is_dir) else path
        if path.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"output={location}: the name must end in .html.")
        remote.request(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        remote.request(lambda: path.write_bytes(text.encode()))
    except remote.StoreError as error:
        raise UserError(f"Cannot write {location}: {error}. Choose another output.") from error
    return path
