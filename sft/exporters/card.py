"""The model card. It may be published, so it holds no path of this machine and nothing of the data."""

import logging
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from sft.exporters.exporter import Exporter
from sft.hf.hub import Repository
from sft.metrics.best import is_score
from sft.setup.maxtext import checkpoint_path

log = logging.getLogger(__name__)

LICENCE_KEYS = ("license", "license_name", "license_link")


def model_card(exporter: Exporter, method: str, step: int | None, lines: list[dict[str, Any]], name: str) -> str:
    """The text of README.md.

    `method` says how the run trained, `lines` are its metrics, and `name` is what the commands call the export.
    """
    base, weights = Repository.of_model(exporter.spec.config), exporter.spec.config.weights
    base_name = Path(base.location).name if base.is_local else base.location
    licence = _read_licence(base) if weights == "pretrained" else {}
    if checkpoint_path(exporter.spec.config):
        weights = "a MaxText checkpoint's"
    metadata = ModelCardData(
        base_model=None if base.is_local or weights != "pretrained" else base.location,
        library_name=exporter.library,
        pipeline_tag="image-text-to-text" if exporter.spec.config.max_image_size else "text-generation",
        tags=["sft"],
        **licence,
    )
    commands = "\n".join(exporter.commands(".", name)).replace(base.location, base_name)
    paragraphs = [
        f"# {name}",
        f"{base_name} ({weights} weights), fine-tuned with sft-jax for {step or 0} steps: {method}.",
        *(_eval_summary(line) for line in lines if "eval/avg_loss" in line and line["step"] in (0, step)),
    ]
    if exporter.served:
        paragraphs.append(f"To serve it, in its folder:\n\n```\n{commands}\n```")
    if exporter.served and (python := "\n".join(exporter.python("."))):
        paragraphs.append(f"In Python:\n\n```python\n{python}\n```")
    if exporter.served and "--dtype float32" in commands:
        paragraphs.append("Without `--dtype float32`, vLLM rounds the weights to 16 bits.")
    paragraphs.append(_licence_sentence(licence))
    body = "\n\n".join(paragraphs)
    # Not `ModelCard.from_template`, since the body holds the user's text and must not be run as Jinja.
    return str(ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"))


def _eval_summary(line: dict[str, Any]) -> str:
    loss = f"- Eval loss at step {line['step']}: {line['eval/avg_loss']:.4f}"
    scores = [f"{key.removeprefix('eval/')} {value:.4g}" for key, value in line.items() if is_score(key)]
    return ", ".join([loss, *scores])


def _licence_sentence(licence: dict[str, Any]) -> str:
    name = licence.get("license_name") or licence.get("license")
    if isinstance(name, list):
        name = " and ".join(map(str, name))
    return f"The base model's licence, {name}, applies." if name else "The base model's licence applies."


def _read_licence(base: Repository) -> dict[str, Any]:
    """The licence keys of the base model's own card."""
    path = base.file("README.md")
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path else ""
    if not text.lstrip().startswith("---"):
        return {}
    try:
        metadata = ModelCard(text, ignore_metadata_errors=True).data
    except (yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        log.warning("The metadata of %s cannot be read, so the model card does not name the licence: %s", path, error)
        return {}
    return {key: metadata.get(key) for key in LICENCE_KEYS if metadata.get(key)}
