"""From a run's checkpoint to a folder that other tools open, checked by reading it back."""

import json
import logging
import re
import shlex
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sft.config.load import validate
from sft.config.schema import Config
from sft.errors import RunFailed, UserError
from sft.exporters import destination, files, probe
from sft.exporters.card import model_card
from sft.exporters.exporter import Exporter, Served
from sft.exporters.gguf import GgufExporter
from sft.exporters.maxtext import MaxTextExporter
from sft.exporters.peft import PeftExporter
from sft.exporters.request import Request
from sft.exporters.transformers import TransformersExporter
from sft.hf.hub import ADAPTER_CONFIG, TOKENIZER_FILES, Repository
from sft.hf.upload import Upload
from sft.jobs.quantizing import cost_of_quantizing
from sft.models.decoder import Decoder
from sft.rendering.tokenizer import load_renderer
from sft.setup.compilation import compilation_cache
from sft.setup.maxtext import checkpoint_path
from sft.setup.objective import describe_method
from sft.setup.resolve import resolve, with_weights
from sft.setup.run_spec import RunSpec
from sft.setup.settings import Settings
from sft.setup.stages import Checkpoint
from sft.setup.tokens import generation_config
from sft.setup.weights import open_lazily
from sft.sharding.hosts import work_alone

log = logging.getLogger(__name__)

EXPORTERS: dict[str, type[Exporter]] = {
    "transformers": TransformersExporter,
    "peft": PeftExporter,
    "gguf": GgufExporter,
    "maxtext": MaxTextExporter,
}
# As a share of the largest logit. Merging in float32 moves logits by about a hundredth of this.
TOLERANCE = 1e-3


@dataclass
class Exported:
    gap: float | None = None
    """The largest difference between the run's logits and the export's. None if a layer is too large to run."""
    notes: list[str] = field(default_factory=list)
    """For the user: what rounding costs, and how to serve the result."""


def export(
    settings: Settings,
    checkpoint: Checkpoint | None,
    output: Any,
    request: Request,
    upload: Upload | None = None,
    overwrite: bool = False,
) -> Exported:
    """Without a `checkpoint`, exports the model that `settings` load, such as a base with a restored adapter."""
    config, run = settings.config, checkpoint and checkpoint.run
    if request.format == "peft" and not config.lora.enable_lora:
        raise UserError("merge=false writes a LoRA adapter, but this run trained all weights. Leave it out.")
    work_alone()
    if jax.process_count() > 1:
        location = run and run.folder.location
        raise UserError(f"Export needs one process. On one host: sft export run={location} output={output}")
    trained = validate(run.settings) if run else config
    spec = resolve(settings, jax.devices(), trains=False, run=run)
    has_tokenizer = config.tokenizer_path or (not run and any(map(Repository.of_model(config).file, TOKENIZER_FILES)))
    served = _served(spec, trained) if has_tokenizer else None
    EXPORTERS[request.format](spec, request.dtype or "float32", served, request)  # Refuses before any download.
    spec = with_weights(spec)
    # Adapters are float32 even beside a bfloat16 base, and rounding the merged sum would undo much of the training.
    # The scales that MaxText folds into its weights would be rounded too.
    exact_dtype = "float32" if config.lora.enable_lora or request.format == "maxtext" else spec.options.weight_dtype
    exporter = EXPORTERS[request.format](spec, request.dtype or exact_dtype, served, request)
    is_exact = exporter.dtype in (exact_dtype, "float32", "f32")
    name = _served_name(upload.repo.rpartition("/")[2] if upload else output.name)
    if not served:
        log.warning("The run had no tokenizer, so the export has none.")

    with compilation_cache(config.jax_cache_dir), destination.all_or_nothing(output, overwrite) as staging:
        step, lines = checkpoint and checkpoint.step, run.folder.metrics() if run else []
        card = model_card(exporter, describe_method(trained), step, lines, name)
        (staging / "README.md").write_text(card, encoding="utf-8")
        with tempfile.TemporaryFile(dir=staging) as scratch:
            model = open_lazily(spec, checkpoint, scratch)
            exporter.write(model, staging)
            result = _compare_logits(exporter, staging, model, is_exact)
        if request.format == "gguf" and not is_exact:
            result.notes += cost_of_quantizing(exporter, staging, checkpoint)
        failure = upload and _upload(upload, staging, config)
    if failure:
        raise RunFailed(f"{failure} The export itself is whole, in {output}.") from failure
    result.notes += [f"Uploaded to https://huggingface.co/{upload.repo}"] if upload else []
    result.notes += _how_to_serve(exporter, output, name) if served else []
    return result


def _how_to_serve(exporter: Exporter, output: Any, name: str) -> list[str]:
    """Servers read local files, so an export in a bucket is copied first."""
    folder, first = str(output), []
    if not isinstance(output, Path):
        folder, first = f"./{name}", [f"gcloud storage rsync --recursive {shlex.quote(folder)} ./{name}"]
    sections = {
        "To serve it:": first + exporter.commands(shlex.quote(folder), name),
        "In Python:": exporter.python(folder),
    }
    return [line for title, lines in sections.items() if lines for line in (title, *(f"  {x}" for x in lines))]


def _served_name(name: str) -> str:
    """A name that Ollama and the shell take."""
    return re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("-._") or "tuned"


def _served(spec: RunSpec, trained: Config) -> Served:
    renderer, path = load_renderer(spec.config), trained.tokenizer_path
    if path and (not Path(path).is_absolute() or Path(path).exists()):
        source = Repository.of_tokenizer(trained)
    elif spec.config.weights == "random":
        source = Repository.of_tokenizer(spec.config)
    else:
        source = Repository.of_model(spec.config)
    return Served(renderer, generation_config(spec, renderer), source)


def _compare_logits(exporter: Exporter, folder: Path, model: Decoder, is_exact: bool) -> Exported:
    """`is_exact` says that the export's precision holds the weights of `model`, the run's, without rounding."""
    written, device = exporter.read_back(folder), exporter.spec.devices[0]
    vocabulary = probe.sample_vocabulary(model, exporter.vocab_size)
    if not probe.fits(model, exporter.spec.available_memory):
        log.warning("One layer is too large for a device of this machine, so the export's logits were not checked.")
        return Exported()
    expected = probe.probe(model, vocabulary, device)
    gap = float(np.abs(probe.probe(written, vocabulary, device) - expected).max())
    if is_exact and not gap <= TOLERANCE * np.abs(expected).max():
        raise RunFailed(f"Read back, the export's logits differ from the run's by {gap:.3g}. It was not kept.")
    if not (type(exporter) is TransformersExporter and exporter.dtype == "float32"):
        return Exported(gap)
    moved = np.abs(probe.probe(written, vocabulary, device, round_to=jnp.bfloat16) - expected).max()
    when = "Without --dtype float32," if exporter.vllm_dtype == "float32" else "For this model,"
    return Exported(gap, [f"{when} vLLM rounds the weights to 16 bits. bfloat16 moves logits by up to {moved:.2g}."])


def _upload(upload: Upload, staging: Path, config: Config) -> RunFailed | None:
    """Returns a failure instead of raising it, so that the local export is still kept."""
    adapter, base = staging / ADAPTER_CONFIG, Repository.of_model(config)
    local = (
        json.loads(adapter.read_bytes()) if adapter.exists() and base.is_local and not checkpoint_path(config) else None
    )
    if local:  # A path of this machine is not published.
        files.write_json(adapter, local | {"base_model_name_or_path": Path(base.location).name})
    try:
        upload.send(staging)
    except RunFailed as error:
        return error
    finally:
        if local:
            files.write_json(adapter, local)
    return None
