"""One eval pass over a base model or a run's checkpoint."""

from pathlib import Path

import jax

from sft.config.objects import Objects
from sft.inference.held_out import scorer_for_evals
from sft.inference.row_results import row_results, write_records
from sft.inference.scoring import with_default_metrics
from sft.jobs.preparation import prepare_objective
from sft.models.decoder import Decoder
from sft.setup.compilation import compilation_cache
from sft.setup.images import store_features, with_tile_inputs
from sft.setup.resolve import resolve, with_weights
from sft.setup.settings import Settings
from sft.setup.stages import Checkpoint
from sft.setup.tokens import read_data
from sft.setup.weights import load_base, open_model
from sft.sharding.hosts import fail_together, on_leader
from sft.storage.outputs import check_output_file


def evaluate(
    settings: Settings,
    checkpoint: Checkpoint | None,
    objects: Objects,
    loaded: Decoder | None = None,
    output: str | None = None,
    overwrite: bool = False,
) -> dict[str, float]:
    """`loaded` is the model, if it is in memory already. `output` is a file for each row's result."""
    run = checkpoint and checkpoint.run
    with fail_together():
        spec = resolve(settings, jax.devices(), trains=False, objects=objects, run=run)
        spec, data = read_data(spec, objects, run)
        spec, data = with_tile_inputs(with_weights(spec), data)
        if not (run and "eval_metrics" in run.manifest.given):
            spec = with_default_metrics(spec, data)
        scorer = scorer_for_evals(spec, data, objects)
    assert data.eval
    if output:
        inputs = [Path(name).expanduser() for name in (*data.eval.examples.sources, *spec.config.files("train"))]
        on_leader(lambda: check_output_file(output, inputs, overwrite))
    from sft.jobs.loop import evaluate_once  # Imports Tunix, which takes seconds.

    with compilation_cache(spec.config.jax_cache_dir):
        store_features(spec, data)
        prepared = prepare_objective(spec, data, None, lambda: load_base(spec), run and run.folder)
        model, step = loaded or open_model(spec, checkpoint), checkpoint.step if checkpoint else 0
        line, losses = evaluate_once(spec, model, data.eval, scorer, prepared["eval"], step, bool(output))
    if output:
        records = row_results(data.eval, losses, scorer, step, line)
        on_leader(lambda: write_records(list(records), Path(output).expanduser()))
    return line
