"""The Python interface. JAX is imported only once a job's settings have passed their checks."""

import contextlib
import gc
import hashlib
import logging
import os
import time
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from sft.config.load import flatten, read_list
from sft.config.objects import Metric, name_rewards
from sft.config.schema import SAMPLING_KEYS, ModelKeys, ShardingKeys, Step
from sft.config.urls import bucket_url
from sft.errors import RunFailed, UserError, did_you_mean
from sft.exporters.request import Request
from sft.jobs import launch
from sft.metrics.best import Ranking
from sft.metrics.rewards import Rewards
from sft.reporting import comparison, page
from sft.storage import listing, remote
from sft.storage.run_folder import RunFolder
from sft.storage.stored import StoredRun

if TYPE_CHECKING:
    from sft.inference.model import LoadedModel
    from sft.reporting.preview import Preview

log = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
READING_KEYS = ("data_encoding", "skip_bad_rows", "train_data_columns", "train_image_column", "prompt_template")
# The keys of one call to a loaded model. Any other key says what to load.
CALL_KEYS = (*SAMPLING_KEYS, *READING_KEYS, "tools", "input_column", "output_column", "overwrite")

SAMPLE_KEYS = (*(key for key in CALL_KEYS if key not in ("stop", "logprobs", "output_column")), "reward", "keep")


class Model:
    """A model that stays in memory. `load` returns one."""

    def __init__(self, model: "LoadedModel", keys: Mapping[str, Any]) -> None:
        self._model = model
        self._keys = {"system_prompt" if key == "system" else key: value for key, value in keys.items()}

    def __repr__(self) -> str:
        if checkpoint := self._model.checkpoint:
            return f"Model({str(checkpoint.run.folder.location)!r}, step={checkpoint.step})"
        return f"Model({self._model.settings.config.model!r})"

    @overload
    def generate(self, prompt: Any, *, n: int, **keys: Any) -> list[Any]: ...
    @overload
    def generate(self, prompt: str, **keys: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[Messages], **keys: Any) -> list[str]: ...
    @overload
    def generate(self, prompt: Any, **keys: Any) -> Any: ...
    def generate(
        self, prompt: Any, *, system: str | None = None, tools: Any = None, input_column: str | None = None, **keys: Any
    ) -> Any:
        """The reply to a text or a list of messages, or the replies to a list of those or to rows of data.

        Each reply is a `str` with a `finish_reason` ("stop", or "length" if it was cut off), its `logprobs`, and the
        `message` that `chat` would return. Rows are a list of dicts, a DataFrame or a `datasets.Dataset`, and are read
        as `predict` reads them.

        Args:
            system: A system prompt, in place of the run's.
            tools: Tool definitions in OpenAI's shape or any other that training reads, or a JSON file of them.
            **keys: `max_new_tokens`; `temperature` (0, greedy), and with it `top_p`, `top_k` and `seed`; `stop`, a text
                or a list of texts; `logprobs`, True or a number of likeliest tokens; and `n`, which makes each reply a
                list of that many.
        """
        from sft.inference.predict import Task, generate

        sampling = _only(keys, SAMPLING_KEYS)
        return generate(self._model, Task(prompt, sampling, system=system, input_column=input_column, tools=tools))

    @overload
    def chat(self, messages: Messages, *, n: int, **keys: Any) -> Messages: ...
    @overload
    def chat(self, messages: Messages, *, n: None = None, **keys: Any) -> dict[str, Any]: ...
    def chat(self, messages: Messages, *, system: str | None = None, tools: Any = None, **keys: Any) -> Any:
        """The next message of a conversation, which can be appended to it. With `n`, a list of that many.

        It has `role`, `content`, `reasoning_content`, `finish_reason`, and `tool_calls`, whose `function.arguments` are
        dicts. Takes the keys of `generate`.
        """
        from sft.inference.model import read_tools_key

        if not (isinstance(messages, list | tuple) and messages and all(isinstance(x, dict) for x in messages)):
            raise UserError('messages must be a list of turns, such as [{"role": "user", "content": "Hi"}].')
        replies = self._model.replies([messages], system, read_tools_key(tools), _only(keys, SAMPLING_KEYS))
        return replies[0].message if keys.get("n") is None else [reply.message for reply in replies]

    def predict(self, input_file: Any, output: str | os.PathLike[str], **keys: Any) -> int:
        """Writes each row of `input_file` to `output` with its `prediction`, and returns how many there are.

        `input_file` is anything that `finetune` takes as `train_file`. Takes the keys of `generate`, and
        `output_column`, `overwrite` and `skip_bad_rows`. If it is stopped, the same call goes on.
        """
        from sft.inference.predict import Task, predict

        _only(keys, (*CALL_KEYS, "system"))
        sampling, reading = _take(keys, SAMPLING_KEYS), _take(keys, READING_KEYS)
        return predict(self._model, Task(input_file, sampling, reading, **keys), os.fspath(output))

    def sample(self, input_file: Any, output: str | os.PathLike[str], **keys: Any) -> int:
        """Draws `n` replies (8) to each row, writes those to keep as training data, and returns how many rows that is.

        Takes `input_file` and the other keys as `predict` does, but `temperature` is 1 unless it is given.

        Args:
            reward: A built-in score's name, "file.py:function", a function with TRL's signature, or a list of those.
            keep: "best", which is the default with a reward; "all"; or "pairs" of the best and the worst, for DPO.
        """
        from sft.inference.predict import Task
        from sft.inference.rejection import sample

        _only(keys, (*SAMPLE_KEYS, "system"))
        entries, functions = name_rewards(keys.pop("reward", None))
        rewards, keep = Rewards(read_list("reward", entries), functions), keys.pop("keep", None)
        sampling = {"n": 8, "temperature": 1.0} | {k: x for k, x in _take(keys, SAMPLING_KEYS).items() if x is not None}
        task = Task(input_file, sampling, _take(keys, READING_KEYS), **keys)
        return sample(self._model, task, os.fspath(output), rewards, keep)

    def evaluate(self, **keys: Any) -> dict[str, float]:
        """The `eval/*` values. `keys` name the data and the scores, as in `eval_file=`; a run's own by default.

        `output=` names a file that also gets each row's loss, answer and scores, and `overwrite=True` replaces it.
        """
        for key in flatten(keys):
            if key.partition(".")[0] in {*ModelKeys.model_fields, *ShardingKeys.model_fields, "step"}:
                raise UserError(f"{key} says what to load, so give it to sft.load.")
        checkpoint = self._model.checkpoint
        if checkpoint is None:
            return launch.evaluate(None, None, self._keys | keys, self._model)
        # The checkpoint is named by its run, whether that was given as `model` or not.
        own = {key: value for key, value in self._keys.items() if key != "revision" and key != "model"}
        moved = {"model": self._model.settings.given["model"]} if "model" in self._model.settings.given else {}
        return launch.evaluate(checkpoint.run, checkpoint.step, own | moved | keys, self._model)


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
        options = _take(keys, (*SAMPLING_KEYS, "tools", "input_column"))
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


def predict_once(
    run: StoredRun | None, step: Step, input_file: Any, output: str | os.PathLike[str], keys: dict[str, Any]
) -> int:
    options = _take(keys, CALL_KEYS)
    with launch.model_on_all_hosts(run, step, keys) as model:
        return Model(model, keys).predict(input_file, output, **options)


def sample_once(
    run: StoredRun | None, step: Step, input_file: Any, output: str | os.PathLike[str], keys: dict[str, Any]
) -> int:
    options = _take(keys, (*CALL_KEYS, *SAMPLE_KEYS))
    with launch.model_on_all_hosts(run, step, keys) as model:
        return Model(model, keys).sample(input_file, output, **options)


def finetune(
    model: str | os.PathLike[str] | None = None,
    train_file: Any = None,
    eval_file: Any = None,
    *,
    lora: bool | Mapping[str, Any] | None = None,
    optimizer: Any = None,
    metric: Metric | Mapping[str, Metric] | None = None,
    **keys: Any,
) -> Run:
    """Fine-tunes a model. Interrupting keeps the run, and the same call again resumes it.

    Args:
        model: A preset such as "gemma2-2b", a Hub id, or the folder of a Hugging Face model, a PEFT adapter or a run.
        train_file: A path, a list of dicts, a pandas DataFrame or a `datasets.Dataset`. Unset: a demo set.
        eval_file: Held-out data in any of those forms, or a dict of such sets by name, which are also scored apart.
            Without it, or `eval_holdout_fraction`, nothing is evaluated.
        lora: True for LoRA with its defaults, or keys such as `{"enable_lora": True, "lora_rank": 16}`.
        optimizer: Replaces AdamW and its clipping. Either an optax transformation, or a function that makes one from
            the learning-rate schedule, such as `optax.lion`; only then is the learning rate logged.
        metric: A function of an answer, its reference and perhaps the `row`, or a dict of such functions by name. It
            gives a number, a dict of numbers, or None to skip the row. It scores the `report_prompts` answers of the
            base model and the tuned one; see `Run.answers`.
        **keys: Any other key of `sft train --help`, such as `steps`, `learning_rate` or `run_name`.
            `reward` may list functions with TRL's signature.
            `eval_metrics` may list functions like `metric`, and `objective` takes an `sft.Objective` of your own.

    Raises:
        UserError: A key or the data is wrong. The message says how to mend it.
        RunFailed: The loss was not finite, or the disk is full.
        Interrupted: The cell was interrupted. The finished steps are saved.
    """
    started = time.perf_counter()
    with _freeing_memory():
        return Run(launch.train(_as_keys(model, train_file, eval_file, lora) | keys, started, optimizer, metric))


def run_sweep(
    model: str | os.PathLike[str] | None = None,
    train_file: Any = None,
    eval_file: Any = None,
    *,
    lora: bool | Mapping[str, Any] | None = None,
    optimizer: Any = None,
    metric: Metric | Mapping[str, Metric] | None = None,
    **keys: Any,
) -> Runs:
    """As `finetune`, once for each combination of the lists that are given for numbers or choices.

    So `learning_rate=[1e-4, 3e-4], lora={"lora_rank": [8, 32]}` makes four runs, and one report on them. The same call
    again resumes. A trial that diverges has the status "failed", and `RunFailed` is raised only if all do.
    """
    started = time.perf_counter()
    with _freeing_memory():
        return sweep_from(started, _as_keys(model, train_file, eval_file, lora) | keys, optimizer, metric)


def sweep_from(started: float, keys: Mapping[str, Any], optimizer: Any = None, metric: Any = None) -> Runs:
    locations = launch.sweep(keys, started, optimizer, metric)
    digest = hashlib.sha256(repr(sorted(location.name for location in locations)).encode()).hexdigest()[:6]
    runs = Runs([RunFolder.at(os.fspath(location)) for location in locations], f"sweep-{digest}.html")
    from sft.sharding.hosts import is_leader

    if is_leader():
        runs.report()
    if all(row["status"] == "failed" for row in runs.rows):
        raise RunFailed(f"Every trial diverged. Try a lower learning_rate. The report is {runs.report_path}")
    return runs


@contextlib.contextmanager
def _freeing_memory() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, RuntimeError) as error:
        # A notebook keeps its last traceback, whose frames would hold the model while the next call loads another.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        gc.collect()


def preview_data(
    model: str | os.PathLike[str] | None = None,
    train_file: Any = None,
    eval_file: Any = None,
    *,
    lora: bool | Mapping[str, Any] | None = None,
    examples: int = 3,
    **keys: Any,
) -> "Preview":
    """What `finetune` would train on, given the same keys. Loads no weights, and displays the first `examples`."""
    return launch.preview(_as_keys(model, train_file, eval_file, lora) | keys, examples, log=False)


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


def _take(keys: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Takes these keys out of `keys`."""
    return {name: keys.pop(name) for name in names if name in keys}


def _only(keys: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    for key in keys.keys() - set(names):
        raise UserError(f"{key} is no key of this call.{did_you_mean(key, names)} Give the model's keys to sft.load.")
    return keys


def _as_keys(model: Any, train_file: Any, eval_file: Any, lora: Any) -> dict[str, Any]:
    lora = {"enable_lora": lora} if isinstance(lora, bool) else lora
    named = {"model": model, "train_file": train_file, "eval_file": eval_file, "lora": lora}
    return {key: value for key, value in named.items() if value is not None}
