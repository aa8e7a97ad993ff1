"""A job's tokens: its data, checked against the model, and the tokens that end a reply."""

from typing import Any

from sft.config.objects import Objects
from sft.data.lengths.limits import Limits
from sft.data.prepare import Data, prepare_data, rereadable, synthetic_data
from sft.errors import UserError
from sft.hf.hub import Repository
from sft.rendering.renderer import Renderer
from sft.setup import held_out, lengths, sharing
from sft.setup.images import with_image_size
from sft.setup.reuse import data_key
from sft.setup.run_spec import RunSpec
from sft.storage.stored import StoredRun


def read_data(spec: RunSpec, objects: Objects, run: StoredRun | None) -> tuple[RunSpec, Data]:
    """The job with the lengths that its data has, and that data. It keeps the lengths and the split of `run`."""
    config, vocab_size, trains = spec.config, spec.base.spec.vocab_size, spec.job.trains
    if config.dataset_type == "synthetic":
        if sharing.is_left_to_the_data(spec, run):
            spec = sharing.turned_off(spec, 0.0)
        eval_rows = spec.eval_shape.rows if spec.eval_shape else 0
        return spec, synthetic_data(spec.config, vocab_size, eval_rows, spec.longest_row)
    given = spec.reuse.get("records", None, lambda: rereadable(objects.data))
    kept = held_out.kept_records(spec.settings, run, given, trains)

    def read(spec: RunSpec, limits: Limits) -> Data:
        prepared = spec.reuse.get("data", data_key(spec.config), dict)
        if (key := (limits, tuple(kept or ()))) not in prepared:
            prepared[key] = prepare_data(spec.config, given, train=trains, limits=limits, held_out=kept)
        return prepared[key]

    fitted, data = lengths.read_to_fit(spec, run, read)
    if sharing.is_left_to_the_data(fitted, run) and (saved := sharing.saved_share(data)) < sharing.LEAST_SAVED_SHARE:
        fitted, data = lengths.read_to_fit(sharing.turned_off(spec, saved), run, read)
    spec = with_image_size(fitted, data)
    spec.reuse.get("description", data.report(), data.log)  # The same data is described only once.
    if run and kept and not trains:
        held_out.warn_if_changed(run, kept, data)
    # The device would clamp such an id, and silently read another token's embedding.
    for split in data.splits:
        if (largest := split.examples.largest_id()) >= vocab_size:
            raise UserError(
                f"The {split.name} data has token id {largest}, but model={config.model} has only {vocab_size} "
                "embeddings. Set tokenizer_path to the model's own tokenizer."
            )
    return spec, data


def stop_ids(spec: RunSpec, renderer: Renderer) -> list[int]:
    return generation_config(spec, renderer)["eos_token_id"]


def generation_config(spec: RunSpec, renderer: Renderer) -> dict[str, Any]:
    """The base model's generation config, with the end-of-turn token added to the stop tokens."""
    published = {}
    if spec.config.weights == "pretrained":
        published = Repository.of_model(spec.config).read_json("generation_config.json") or {}
    known = published.get("eos_token_id", spec.base.hf_config.get("eos_token_id"))
    stops = [*renderer.stop_ids(), *(known if isinstance(known, list) else [known])]
    published.pop("_from_model_config", None)
    return published | {"eos_token_id": [token for token in dict.fromkeys(stops) if token is not None]}
