"""`manifest.json`: a typed record of what a run used. docs/runs.md describes the run folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"


class Record(BaseModel):
    """A field that a file lacks was not recorded, and is not compared. A field's title names it in messages."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class LoraRecord(Record):
    rank: Annotated[int, Field(title="lora.lora_rank")]
    alpha: Annotated[float, Field(title="lora.lora_alpha")]
    projections: Annotated[list[str], Field(title="lora.lora_module_path")]
    use_rslora: Annotated[bool, Field(title="lora.use_rslora")]
    use_dora: Annotated[bool, Field(title="lora.use_dora")]
    token_rows: Annotated[list[int], Field(title="trained token rows")]


class ModelRecord(Record):
    """The base model and the adapter shapes that a checkpoint's weights belong to."""

    weights_sample: Annotated[str, Field(title="base model weights")]
    """A digest of some rows of each tensor."""
    weights: Annotated[str | None, Field(title="base model weights")] = None
    """A digest of every byte."""
    config: dict[str, JsonValue]
    """The text model's `config.json`."""
    config_is_whole: bool = True
    weight_dtype: Annotated[str, Field(title="weight_dtype")]
    enable_lora: Annotated[bool, Field(title="lora.enable_lora")]
    lora_weight_qtype: Annotated[str | None, Field(title="lora.lora_weight_qtype")]
    lora: LoraRecord | None = None
    freezes_tower: Annotated[bool, Field(title="freeze_vision_encoder_params")] = True


class TrainingRecord(Record):
    """What must stay the same, besides the model and the data, for a checkpoint to be trained on."""

    objective: Annotated[str, Field(title="objective")]
    objective_code: Annotated[str | None, Field(title="the objective's code")] = None
    """A digest of an objective that was given from Python."""
    optimizer: Annotated[str, Field(title="optimizer")]
    optimizer_state: Annotated[str | None, Field(title="optimizer state")]
    restored_adapter: Annotated[str | None, Field(title="restored adapter")]
    restored_adapter_weights: Annotated[str | None, Field(title="restored adapter")] = None
    trainable_parameters_mask: Annotated[list[str], Field(title="trainable_parameters_mask")]
    quantize_experts: Annotated[bool, Field(title="lora.quantize_experts")]
    rows_per_update: Annotated[
        int, Field(title="rows in an update (per_device_batch_size x devices x gradient_accumulation_steps)")
    ]
    ramp_up: Annotated[list[int], Field(title="batch ramp-up (steps, rows)")]
    data_shares: Annotated[list[float] | None, Field(title="data shares")]
    max_target_length: Annotated[int, Field(title="max_target_length")]
    """For `auto`: the longest training row, or the model's context if that is shorter."""
    num_iterations: Annotated[int | None, Field(title="rl.num_iterations")] = None
    packing: Annotated[bool, Field(title="packing")]
    share_prefixes: Annotated[bool, Field(title="share_prefixes")]
    enable_data_shuffling: Annotated[bool, Field(title="enable_data_shuffling")]
    data_shuffle_seed: Annotated[int, Field(title="data_shuffle_seed")]
    streaming: Annotated[bool, Field(title="streaming")] = False


class DataRecord(Record):
    """The training data, from its files to its packed rows."""

    rules: str | None = None
    """A digest of the code that made the tokens."""
    files: list[str] | None = None
    """A digest of each data file, and of `chat_template_path`."""
    columns: dict[str, str] = {}
    """Each column that was read, and its role."""
    longest_reply: int | None = None
    """The most supervised tokens in one example."""
    chat_template: Annotated[str | None, Field(title="chat template")]
    tokens: Annotated[str, Field(title="train data")]
    rows: Annotated[str | None, Field(title="packed rows")] = None
    """A digest of the first epoch's rows."""
    streamed_files: Annotated[int | None, Field(title="streamed files")] = None
    """With `streaming`, how many there are. The digests above are then of the first sample."""
    streamed_bytes: int | None = None
    """Their size, which may change in mid-run, as when a bad row is mended."""


class LengthRecord(Record):
    """What `max_target_length=auto` chose."""

    row: int
    """Tokens in a packed row."""
    longest_row: int | None
    """What the memory had room for, if the data would have had longer rows."""


class StageRecord(Record):
    """The run or the adapter that was merged to make a base model."""

    source: str
    step: int | None
    digest: str | None = None


class Manifest(Record):
    version: str | None = None
    """The package's version in the latest attempt."""
    migrated_from: str | None = None
    """The commit of the release that began the run, if that wrote an earlier format."""
    given: dict[str, JsonValue] = {}
    """The keys that the user gave in the latest attempt."""
    automatic: dict[str, JsonValue] = {}
    """The values that were chosen for the run."""
    revisions: dict[str, str | None] = {}
    """The branches or tags by which the commits in `config.yml` were found."""
    paths: dict[str, str] = {}
    """For each absolute path in `config.yml` and `stages`, the way to it from the run's folder."""
    stages: dict[str, StageRecord] = {}
    """By `model` or `teacher_model`."""
    model: ModelRecord | None = None
    teacher: ModelRecord | None = None
    training: TrainingRecord | None = None
    data: DataRecord | None = None
    lengths: LengthRecord | None = None
    held_out: list[str] | None = None
    """With `eval_holdout_fraction`: a digest of each record that is held out."""
    short_batches: list[tuple[int, int]] = []
    """Each step at which an earlier, shorter run ended in mid-batch, and how many rows that batch lacked."""
    eval_data: str | None = None
    """A digest of the examples behind the eval lines of `metrics.jsonl`."""
    metrics: dict[str, str] = {}
    """A digest of each of `eval_metrics` that is the user's own function."""
    report_metrics: dict[str, str] = {}
    """The same for `finetune`'s `metric`."""
    tokenizer_files: dict[str, str] = {}

    def updated(self, **fields: Any) -> "Manifest":
        return Manifest.model_validate({name: getattr(self, name) for name in self.model_fields_set} | fields)

    def text(self) -> str:
        return self.model_dump_json(indent=2, exclude_unset=True) + "\n"


def relative_paths(paths: Iterable[str], folder: str | Path) -> dict[str, str]:
    """`Manifest.paths` for a run in `folder`. From an object store there is no way to a local path."""
    if not Path(folder).is_absolute():
        return {}
    return {path: os.path.relpath(path, folder) for path in paths if Path(path).is_absolute()}


def differences(stored: Record | None, now: Record | None) -> list[str]:
    """A line for each titled field, at any depth, that both records hold with different values."""
    lines: dict[str, str] = {}
    for title, before, after in _titled_pairs(stored, now):
        if before != after:
            lines.setdefault(title, f"{title}: {before} -> {after}")
    return list(lines.values())


def _titled_pairs(stored: Record | None, now: Record | None) -> Iterator[tuple[str, Any, Any]]:
    if stored is None or now is None:
        return
    for name, field in type(now).model_fields.items():
        if name not in stored.model_fields_set & now.model_fields_set:
            continue
        before, after = getattr(stored, name), getattr(now, name)
        if isinstance(before, Record) and isinstance(after, Record):
            yield from _titled_pairs(before, after)
        elif field.title:
            yield field.title, before, after
