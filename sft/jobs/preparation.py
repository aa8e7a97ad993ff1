"""Running an objective's preparation, and keeping its results with the run."""

from collections.abc import Callable, Mapping

import numpy as np

from sft.data.batching.batches import eval_batches
from sft.data.prepare import Data
from sft.models.decoder import Decoder
from sft.setup.run_spec import RunSpec
from sft.sharding.hosts import is_leader, wait_for_all
from sft.storage.run_folder import RunFolder
from sft.training.objectives.base import Model, Preparation
from sft.training.source import BatchSource, FixedBatches

Prepared = Mapping[str, np.ndarray]


def prepare_objective(
    spec: RunSpec, data: Data, source: BatchSource | None, base: Callable[[], Decoder], folder: RunFolder | None
) -> dict[str, Prepared]:
    """The objective's prepared inputs, for `train` and for `eval`. Only a job that trains stores them in `folder`."""

    def base_model() -> Model:
        from sft.adapters.model import TunixMaxTextAdapter  # Imports Tunix, which takes seconds.

        return TunixMaxTextAdapter(base())

    work = [(data.train, source.dataset, spec.train_layout)] if data.train and isinstance(source, FixedBatches) else []
    if data.eval and spec.eval_shape:
        batches = eval_batches(data.eval, spec.eval_shape.rows, spec.config.eval_steps)
        work.append((data.eval, batches, spec.eval_layout))
    prepared: dict[str, Prepared] = {"train": {}, "eval": {}}
    for split, batches, layout in work if spec.objective.prepared_inputs else ():
        files = {name: f"{name}-{split.examples.fingerprint}.npz" for name in spec.objective.prepared_inputs}
        stored = {name: folder.read_array(file) for name, file in files.items()} if folder else {}
        known = {name: values for name, values in stored.items() if values is not None}
        wait_for_all("prepared inputs read")
        prepared[split.name] = spec.objective.prepare(Preparation(split, batches, layout, base_model, known))
        if folder and spec.job.trains and is_leader():
            for name, values in prepared[split.name].items():
                if not (name in known and np.array_equal(values, known[name], equal_nan=True)):
                    folder.write_array(files[name], values)
    return prepared
