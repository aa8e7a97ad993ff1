"""What rounding a GGUF file costs, on the run's eval data. Unlike the rest of an export, this loads the whole model.

llama.cpp rounds activations as well as weights, so our loss on the rounded weights can stay level while its answers
change. Only its own answers show that.
"""

import gc
import itertools
import math
import shutil
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

import numpy as np

from sft.config.objects import FROM_PYTHON, Objects
from sft.data.batching.split import Split
from sft.data.examples import Examples
from sft.errors import RunFailed, UserError
from sft.exporters import llama_cpp
from sft.exporters.exporter import Exporter
from sft.exporters.gguf import FILE
from sft.inference.model import Encoded, LoadedModel
from sft.models.decoder import Decoder
from sft.models.weights import place_weights
from sft.setup.resolve import revise
from sft.setup.run_spec import RunSpec
from sft.setup.stages import Checkpoint
from sft.setup.tokens import read_data
from sft.setup.weights import open_model

MOST_PROMPTS, MOST_NEW_TOKENS = 32, 128
SHOWN_CHARACTERS = 60


def cost_of_quantizing(exporter: Exporter, folder: Path, checkpoint: Checkpoint | None) -> list[str]:
    """Notes for the user, on what was measured and what was not."""
    unmeasured = f"What {exporter.dtype} costs was not measured:"
    try:
        spec, split = _eval_data(exporter.spec, checkpoint)
    except UserError as error:
        return [f"{unmeasured} {error}"]
    rounded, step = exporter.read_back(folder), checkpoint.step if checkpoint else 0
    if _memory_in_float32(spec, rounded) > spec.available_memory:
        return [f"{unmeasured} this machine has no room for the whole model in float32. Try its answers yourself."]
    answers = _compare_answers(exporter, folder, checkpoint, split.examples)
    before = _eval_loss(spec, open_model(spec, checkpoint), split, step)
    gc.collect()  # Reference cycles would keep that model beside the next.
    after = _eval_loss(spec, place_weights(rounded, spec.train_layout), split, step)
    return [f"Eval loss: {before:.4f} before quantizing, {after:.4f} with only the weights rounded.", *answers]


def _eval_data(spec: RunSpec, checkpoint: Checkpoint | None) -> tuple[RunSpec, Split]:
    """A preference run's pairs are scored as plain replies, on both sides."""
    config, run, objective = spec.config, checkpoint and checkpoint.run, spec.objective
    if not (config.has_eval_data or config.is_demo) or (config.eval_file or config.train_file) == FROM_PYTHON:
        raise UserError("the run has no eval data to read. Set eval_file.")
    if run and run.settings["use_dpo"] and spec.settings.given.get("use_dpo", True):
        columns = spec.settings.given.get("train_data_columns", run.settings["train_data_columns"])
        spec = revise(spec, {"use_dpo": True, "train_data_columns": columns})
    spec, data = read_data(spec, Objects(), run)
    assert data.eval
    return replace(spec, objective=objective), data.eval


def _memory_in_float32(spec: RunSpec, rounded: Decoder) -> float:
    shards = [spec.train_layout.sharding_of(x).shard_shape(x.shape) for *_, x in rounded.parameters()]
    return max(spec.needed_memory, 1.25 * 4 * sum(map(math.prod, shards)))


def _eval_loss(spec: RunSpec, model: Decoder, split: Split, step: int) -> float:
    from sft.jobs.loop import evaluate_once  # Imports Tunix, which takes seconds.

    return evaluate_once(spec, model, split, None, {}, step).line["eval/avg_loss"]


def _compare_answers(exporter: Exporter, folder: Path, checkpoint: Checkpoint | None, examples: Examples) -> list[str]:
    unmeasured = "Answers were not compared. llama.cpp also rounds activations, which can change them at the same loss."
    if not shutil.which(llama_cpp.PROGRAM):
        return [f"{unmeasured} With {llama_cpp.PROGRAM} on the PATH, an export compares them."]
    if not (prompts := _prompts(examples)):
        return [f"{unmeasured} The eval data has no prompts."]
    assert exporter.served
    stops, decode = exporter.served.generation_config["eos_token_id"], exporter.served.renderer.decode
    model = LoadedModel(exporter.spec.settings, checkpoint)
    limit = min(MOST_NEW_TOKENS, *map(model.room_after, prompts))
    try:
        served = llama_cpp.greedy_answers(folder / FILE, prompts, limit)
    except RunFailed as error:
        return [f"{unmeasured} {error}"]
    requests = [model.requests(n, Encoded(x, None), {"max_new_tokens": limit})[0] for n, x in enumerate(prompts)]
    own = {reply.number: decode(reply.tokens) for reply in itertools.chain(*model.finished(requests))}
    answered = {number: tokens for number, tokens in enumerate(served) if tokens is not None}
    pairs = [(own[number], decode([x for x in tokens if x not in stops])) for number, tokens in answered.items()]
    changed = [pair for pair in pairs if pair[0] != pair[1]]
    notes = [f"In {llama_cpp.PROGRAM}, {len(changed)} of {len(pairs)} greedy answers differ from the run's."]
    if failed := len(prompts) - len(pairs):
        notes[0] += f" For {failed} more prompts it gave an error, as it does for an answer that is not valid text."
    if changed:
        start = max(0, len(commonprefix(changed[0])) - SHOWN_CHARACTERS // 3)
        before, after = (text[start : start + SHOWN_CHARACTERS] for text in changed[0])
        notes.append(f"  In the first, {before!r} became {after!r}.")
    return notes


def _prompts(examples: Examples) -> list[list[int]]:
    """The tokens before a reply, for replies from all over the data and from any turn, where tool calls are."""
    found = []
    for number in _spread(len(examples)):
        ids, mask = examples.sequences(number)[0]
        starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
        # Supervision from the second token on means plain text, or a whole conversation.
        found += [ids[:start].tolist() for start in starts if start > 1]
    return [found[number] for number in _spread(len(found))]


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, MOST_PROMPTS)).astype(int).tolist()
