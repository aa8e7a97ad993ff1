"""From the settings to a run's checked, tokenized and packed data."""

import functools
import logging
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sft.config import Config
from sft.config.schema import BatchKeys, DataKeys
from sft.data import generated, holdout
from sft.data.audit import Audit
from sft.data.batching.packing import Packing
from sft.data.batching.row_length import choose_row_length
from sft.data.batching.split import Split
from sft.data.cache import tokenize_once
from sft.data.dialects.header import TrainingHeader
from sft.data.dialects.images import IMAGE_COLUMNS, NO_COLUMN, RecordImages
from sft.data.dialects.shapes import SYSTEM_WORDS
from sft.data.examples import Examples
from sft.data.files.cells import plain_value
from sft.data.files.reading import column_name
from sft.data.lengths.limits import Limits
from sft.data.problem_split import ProblemReader, ProblemSplit
from sft.data.split_inputs import SplitInputs, find_inputs
from sft.data.streaming.advice import suggest_streaming
from sft.data.streaming.sample import Stream, take_sample
from sft.data.tokenize import Tokenization
from sft.errors import UserError, printable
from sft.hf.processors.base import Size
from sft.rendering.renderer import Renderer
from sft.rendering.tokenizer import load_renderer

log = logging.getLogger(__name__)

SYNTHETIC_TRAIN_ROWS, SYNTHETIC_EVAL_ROWS = 1024, 8
MOST_LINES_NAMED = 50


@dataclass(frozen=True)
class Data:
    train: Split | None
    eval: Split | None
    renderer: Renderer | None
    limits: Limits = field(default_factory=Limits)
    held_out: list[int] | None = None
    """With `eval_holdout_fraction`: the digests of the eval split's records."""
    stream: Stream | None = None
    """With `streaming`: all of the training data, of which `train` has only a first sample."""
    has_long_rows: bool = False
    """Whether the rows were lengthened for a shared prefix: see `long_rows.py`."""

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.eval) if split]

    @property
    def has_images(self) -> bool:
        return any(split.examples.tiles for split in self.splits)

    @property
    def max_image_size(self) -> int | None:
        """What its images were read with."""
        processor = self.renderer.processor() if self.renderer and self.has_images else None
        return processor and processor.max_image_size

    @functools.cached_property
    def warnings(self) -> list[str]:
        lines = [f"{split.name}: {line}" for split in self.splits for line in split.audit.warnings()]
        if self.train:
            digests = self.train.examples.index["digest"]
            repeats = np.setdiff1d(np.arange(len(digests)), np.unique(digests, return_index=True)[1])
            if len(repeats):
                where = self.train.examples.where(repeats[0])
                lines.append(f"train: {len(repeats):,} examples are duplicates of an earlier one. First: {where}")
            if self.eval and len(leaked := holdout.also_in_training(self.train.examples, self.eval.examples)):
                named = ", ".join(map(self.eval.examples.where, leaked[:MOST_LINES_NAMED]))
                more = f" and {len(leaked) - MOST_LINES_NAMED:,} more" if len(leaked) > MOST_LINES_NAMED else ""
                lines.append(f"eval: the prompts of {len(leaked):,} rows also occur in training: {named}{more}")
        return list(map(printable, lines))

    @property
    def remarks(self) -> list[str]:
        lines = [f"{split.name}: {line}" for split in self.splits for line in split.audit.remarks()]
        size = self.max_image_size or 0
        for split in self.splits if size else ():
            tiles = split.examples.used_tiles()
            sides = [max(tile.image.size) for tile in tiles if tile.index == 0]
            lines.append(
                f"{split.name}: {len(sides):,} different image(s), in {sum(tile.tokens for tile in tiles):,} tokens. "
                f"{sum(side > size for side in sides):,} are larger than max_image_size={size}"
            )
        return lines

    def report(self, config: BatchKeys | None = None, devices: int = 1) -> str:
        """With `config`, it also says how large an update is."""
        updates = [self.train.describe_updates(config, devices)] if self.train and config else []
        return "\n".join([*(split.describe() for split in self.splits), *updates, *self.remarks, *self.warnings])

    def log(self) -> None:
        for line in [*(split.describe() for split in self.splits), *self.remarks]:
            log.info("%s", line)
        for line in self.warnings:
            log.warning("%s", line)


def synthetic_data(config: Config, vocab_size: int, eval_batch_rows: int, length: int) -> Data:
    """Rows of random tokens. If `eval_batch_rows` is 0, there is no eval split."""

    def split(name: str, count: int) -> Split:
        made = generated.synthetic_examples(name, count, length, vocab_size, config.data_shuffle_seed)
        return Split(name, made, _packing(name, config, {}, length))

    eval_rows = config.eval_steps * eval_batch_rows if config.eval_steps > 0 else SYNTHETIC_EVAL_ROWS
    eval = split("eval", eval_rows) if eval_batch_rows else None
    return Data(split("train", SYNTHETIC_TRAIN_ROWS), eval, None, Limits(length))


def prepare_data(
    config: Config,
    objects: Mapping[str, Any],
    *,
    train: bool = True,
    limits: Limits | None = None,
    held_out: Collection[int] | None = None,
    image_sizes: Sequence[Size] = (),
) -> Data:
    """Finds the files, tokenizes their conversations, and packs the examples into rows.

    `objects` holds data given from Python, by key. With `train` false, only the eval data is read. `held_out` has the
    digests of the records that a run has held out, in place of a new split. An unset `max_image_size` is chosen for
    `image_sizes`; if the data's own images then call for another, it is read again.
    """
    limits, objects = limits or Limits.of(config), rereadable(objects)
    names = ("train", "eval") if train or config.eval_holdout_fraction else ("eval",)
    inputs = {name: find_inputs(name, config, objects, config.hf_access_token) for name in names}
    if config.is_demo and train:
        log.info("No train_file was given, so this is the demo set: made-up orders to be logged as JSON records.")
    renderer = load_renderer(config, image_sizes)
    images = RecordImages(renderer.processor, config.train_image_column)
    stream, header = None, TrainingHeader(config.train_data_columns, config.prompt_template, images=images)
    if train and config.streaming:
        whole = inputs["train"]
        sample = take_sample(whole.sources, list(whole.sets.values()) or [range(len(whole.sources))], header)
        stream, inputs["train"] = Stream(whole.sources, header, sample), replace(whole, sources=sample.sources)
    elif train and not config.samples:
        suggest_streaming(inputs["train"].sources, header, Tokenization(renderer, config, header.chosen, limits))
    splits = {name: _read_split(name, inputs[name], renderer, config, limits) for name in names if inputs[name].sources}
    _check_image_columns(config, splits.get("train"))
    if not (config.max_image_size or image_sizes) and (sizes := _sizes_to_read_again(splits, renderer)):
        return prepare_data(config, objects, train=train, limits=limits, held_out=held_out, image_sizes=sizes)
    if limits.row_may_grow and splits:
        shares = config.shares_prefixes and config.packing
        row = choose_row_length(next(iter(splits.values())).examples, limits.row, limits.longest_row, shares)
        text_length, limits = limits.text, replace(limits, row=row, row_may_grow=False)
        for name, split in splits.items():
            index = split.examples.index
            if limits.text > text_length and (index["is_text"] & index["continues"]).any():
                split = _read_split(name, inputs[name], renderer, config, limits)
            splits[name] = replace(split, packing=replace(split.packing, capacity=row))
    for name, split in splits.items():
        splits[name] = replace(split, read_records=functools.partial(_read_records, name, config, objects))
    records = None
    if config.eval_holdout_fraction:
        splits = _hold_out(splits["train"], config, held_out, train)
        records = np.unique(splits["eval"].examples.index["record"]).tolist()
    for split in splits.values():
        _check_no_set_is_empty(split)
    if stream:
        splits["train"] = replace(splits["train"], is_sample=not stream.sample.is_whole)
    return Data(splits.get("train"), splits.get("eval"), renderer, limits, records, stream)


def _check_image_columns(config: DataKeys, train: Split | None) -> None:
    """MaxText's files set the key to `image` whatever the data, so only another name is taken to be meant."""
    for name in map(column_name, config.train_image_column):
        if train and name not in (*train.columns, NO_COLUMN) and not IMAGE_COLUMNS.fullmatch(name):
            raise UserError(f"train_image_column={name}: no row of {', '.join(train.examples.sources)} has it.")


def _sizes_to_read_again(splits: Mapping[str, Split], renderer: Renderer) -> list[Size]:
    """The sizes of the first split's images, if they call for another `max_image_size` than the data was read with."""
    tiles = next((split.examples.tiles.values() for split in splits.values() if split.examples.tiles), ())
    sizes = [tile.image.size for tile in tiles if tile.index == 0]
    processor = renderer.processor() if sizes else None
    return sizes if processor and processor.default_size(sizes) != processor.max_image_size else []


def whole_records(config: Config, objects: Mapping[str, Any]) -> Examples:
    """Each record of the training data as one example: not split, not in branches, and with none held out."""
    inputs = find_inputs("train", config, objects, config.hf_access_token)
    return _read_split("train", inputs, load_renderer(config), config, Limits(may_branch=False)).examples


def rereadable(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Data may be read again for other lengths, which an iterator does not allow."""
    found = {key: list(data) if isinstance(data, Iterator) else data for key, data in objects.items()}
    return found | {key: rereadable(sets) for key, sets in objects.items() if isinstance(sets, Mapping)}


def _read_records(split: str, config: Config, objects: Mapping[str, Any]) -> Iterator[tuple[tuple[int, int], Any]]:
    for index, source in enumerate(find_inputs(split, config, objects, config.hf_access_token).sources):
        chosen = _chosen_columns(split, config) if source.columns is None else source.columns
        header = TrainingHeader(chosen, config.prompt_template, keeps_cells=True)
        for number, record in source.records(header, lambda kind, message: None):  # The audit has these notes.
            if isinstance(record, Mapping):
                yield (index, number), {column: plain_value(cell) for column, cell in record.items()}


def _chosen_columns(split: str, config: DataKeys) -> tuple[str, ...]:
    return config.eval_data_columns if split == "eval" and config.eval_data_columns else config.train_data_columns


def _read_problems(name: str, inputs: SplitInputs, renderer: Renderer, config: Config, limits: Limits) -> Split:
    reader = ProblemReader(renderer, config, _chosen_columns(name, config), limits)
    examples, audit = reader.read(inputs.sources), reader.audit
    if inputs.remarks:
        audit.note("left_out", " ".join(inputs.remarks))
    if not len(examples):
        reasons = " ".join(audit.warnings()) or "It has no rows."
        raise UserError(f"{', '.join(examples.sources)}: no prompt is left. {reasons}")
    digests = tuple(source.digest for source in inputs.sources)
    packing = _packing(name, config, inputs.sets, limits.row)
    return ProblemSplit(
        name,
        examples,
        packing,
        audit,
        inputs.sets,
        reader.columns,
        digests,
        inputs.apart,
        problems=reader.problems,
        rl=config.rl,
        limits=limits,
    )


def _read_split(name: str, inputs: SplitInputs, renderer: Renderer, config: Config, limits: Limits) -> Split:
    if config.samples:
        return _read_problems(name, inputs, renderer, config, limits)
    chosen = _chosen_columns(name, config)
    examples, audit, columns = tokenize_once(inputs.sources, renderer, config, chosen, limits)
    if inputs.remarks:
        audit.note("left_out", " ".join(inputs.remarks))
    names = ", ".join(source.name for source in inputs.sources)
    if audit.rows and audit.counts.get("two_replies") == audit.rows:
        raise UserError(
            f"{names}: every reply is a list of two texts, as in LLaMA-Factory's ranked pairs. Add use_dpo=true to "
            "prefer the first to the second. To learn the lists as JSON, name the columns in train_data_columns."
        )
    if len(chosen) == 3 and not (config.use_dpo or config.prompt_template):
        _warn_of_system_column(*chosen, audit)
    if not len(examples):
        reasons = " ".join(audit.warnings()) or "It has no rows."
        raise UserError(f"{names}: no example with a supervised token is left. {reasons}")
    digests = tuple(source.digest for source in inputs.sources)
    packing = _packing(name, config, inputs.sets, limits.row)
    return Split(name, examples, packing, audit, inputs.sets, columns, digests, inputs.apart)


def _warn_of_system_column(first: str, second: str, reply: str, audit: Audit) -> None:
    """Three columns read as well as two parts of a prompt and a reply, unless the first is named as a system prompt."""
    if not SYSTEM_WORDS.search(first.lower()):
        template = shlex.quote(f"{{{first}}}: {{{second}}}")
        audit.note(
            "system_column",
            f"The column {first} is the system prompt, as the first of three in train_data_columns. For one prompt "
            f"of both {first} and {second}, set prompt_template={template} train_data_columns={shlex.quote(reply)}",
        )


def _hold_out(whole: Split, config: Config, kept: Collection[int] | None, trains: bool) -> dict[str, Split]:
    fraction, records = config.eval_holdout_fraction, whole.examples.index["record"]
    held = np.isin(records, np.array(list(kept or ()), np.uint64))
    if kept is not None and not held.any() and not trains:
        names = ", ".join(whole.examples.sources)
        raise UserError(f"{names} has changed since the run, and has none of the rows that it held out. Set eval_file.")
    if not held.any():
        held = np.isin(records, holdout.choose_records(whole.examples, fraction))
    if not held.any() or (held.all() and trains):
        raise UserError(f"eval_holdout_fraction={fraction} leaves nothing to train on. Add rows, or set eval_file.")
    packing = _packing("eval", config, {}, whole.packing.capacity)
    eval = replace(whole, name="eval", examples=whole.examples.select(held), packing=packing, audit=Audit(), sets={})
    return (
        {"eval": eval} if held.all() else {"train": replace(whole, examples=whole.examples.select(~held)), "eval": eval}
    )


def _packing(split: str, config: Config, sets: Mapping[str, range], capacity: int) -> Packing:
    packing = Packing.of(config, config.shuffle_seed if split == "train" else None, capacity)
    if config.samples:  # Prompts are drawn one by one, and packed once they have replies.
        packing = replace(packing, packs=False, shares=False)
    if split == "train" and isinstance(config.train_file, dict) and sets:
        return replace(packing, mix=tuple(zip(sets.values(), config.train_file.values(), strict=True)))
    return packing


def _check_no_set_is_empty(split: Split) -> None:
    for name, members in split.members().items():
        if not len(members):
            raise UserError(f"{split.name}_file: no example of {name} is left. {' '.join(split.audit.warnings())}")
