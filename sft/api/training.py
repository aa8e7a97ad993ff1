"""The calls that take `sft train`'s keys: one run, a sweep, and the preview of their data."""

import contextlib
import gc
import hashlib
import os
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sft.api.runs import Run, Runs
from sft.config.objects import Metric
from sft.errors import RunFailed
from sft.jobs import launch
from sft.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from sft.reporting.preview import Preview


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


def _as_keys(model: Any, train_file: Any, eval_file: Any, lora: Any) -> dict[str, Any]:
    lora = {"enable_lora": lora} if isinstance(lora, bool) else lora
    named = {"model": model, "train_file": train_file, "eval_file": eval_file, "lora": lora}
    return {key: value for key, value in named.items() if value is not None}
