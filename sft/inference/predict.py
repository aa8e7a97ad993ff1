"""Answering rows of data. All are checked before the weights are read, and then answered a block at a time."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sft.config.load import read_keys
from sft.config.schema import DataKeys
from sft.data.audit import Audit
from sft.data.dialects.images import RecordImages
from sft.data.dialects.prompts import PromptHeader, chosen_roles, is_conversation
from sft.data.files.images import ImageReader
from sft.data.files.inputs import open_inputs
from sft.data.files.writers import find_writer
from sft.data.files.writing import Writer
from sft.data.prompts import Row, Rows
from sft.errors import UserError
from sft.inference.engine import Request
from sft.inference.journal import Answer, Done, Journal
from sft.inference.model import Encoded, LoadedModel, PromptTooLong, read_tools_key, warn_if_all_alike
from sft.inference.predictions import AnswerColumns, Output, Predictions
from sft.inference.replies import Reply
from sft.inference.sampling import Sampling
from sft.progress import progress
from sft.rendering.conversation import BadRow
from sft.setup.identity import model_record
from sft.sharding.hosts import fail_together, gather, is_leader
from sft.storage.outputs import check_output_file, claimed

log = logging.getLogger(__name__)

PREDICTION_COLUMN = "prediction"
# Prompts are sorted by length and share a prefix within a block, which ends at whichever of these comes first.
BLOCK_ROWS, BLOCK_TOKENS = 2048, 2**20


@dataclass(frozen=True)
class Task:
    """What to answer, and how."""

    data: Any
    """Anything that `train_file` takes."""
    sampling: Mapping[str, Any]
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Data keys for the input, such as `data_encoding`."""
    system: str | None = None
    input_column: str | None = None
    overwrite: bool = False
    tools: Any = None
    """For the rows that offer none of their own."""
    output_column: str = PREDICTION_COLUMN


class Prompts:
    """A task's rows, and the request for each."""

    def __init__(self, model: LoadedModel, task: Task, key: str) -> None:
        """`key` names the data in messages."""
        self._model, self._task, self.renderer = model, task, model.renderer.with_system_prompt(task.system)
        self.audit, self._tools = Audit(), read_tools_key(task.tools)
        self.sampling = Sampling(**{key: value for key, value in task.sampling.items() if value is not None})
        # The run's encoding and its leave to skip rows were for its own files.
        settings = model.settings.decide({"data_encoding": None, "skip_bad_rows": False})
        self._settings = settings.decide(read_keys(task.reading), "given")
        self.config: DataKeys = self._settings.config
        self.inputs = open_inputs(key, task.data, self.config, self.audit.note)

    def read_rows(self) -> Rows:
        checkpoint, named = self._model.checkpoint, self.config.train_data_columns
        data = checkpoint and checkpoint.run.manifest.data
        trained = data.columns if data else {}
        if self._settings.origins.get("train_data_columns") != "given":
            # A run that recorded no columns may still have been told them.
            trained, named = trained or chosen_roles(named), ()
        templates = self.config.prompt_template, self.renderer.template.header
        images = RecordImages(
            self.renderer.processor, self.config.train_image_column, ImageReader(self.config.data_cache_dir)
        )
        has_system_prompt = bool(self.renderer.system_prompt)
        header = PromptHeader(trained, named, self._task.input_column, has_system_prompt, *templates, images=images)
        return Rows(self.inputs, header, self.audit)

    def requests(self, number: int, row: Row) -> list[Request] | BadRow | PromptTooLong:
        """The row's `n` requests, or why it has none."""
        try:
            prompt = row.prompt()
            prompt = replace(prompt, tools=prompt.tools or self._tools)
            return self._model.requests(number, Encoded.of(self.renderer, prompt), self._task.sampling)
        except (BadRow, PromptTooLong) as error:
            return error

    def log_warnings(self) -> None:
        for line in self.audit.warnings():
            log.warning("%s", line)


def generate(model: LoadedModel, task: Task) -> Any:
    """One result for a text or a conversation, and a list of results for a list of those, or for rows.

    A result is a reply, or a list of replies if `n` is given.
    """
    data, n = task.data, task.sampling.get("n")
    is_one = isinstance(data, str)
    is_table = hasattr(data, "column_names") or hasattr(data, "iterrows") or isinstance(data, os.PathLike)
    if not (is_one or is_table) and isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        data = list(data)
        is_one = is_conversation(data)
    are_prompts = isinstance(data, list) and not any(isinstance(item, Mapping | os.PathLike) for item in data)
    if is_one or are_prompts:
        prompts: Any = [data] if is_one else data
        replies = model.replies(prompts, task.system, read_tools_key(task.tools), task.sampling)
    else:
        replies = _row_replies(model, replace(task, data=data))
    results = replies if n is None else [replies[start : start + n] for start in range(0, len(replies), n)]
    return results[0] if is_one else results


def _row_replies(model: LoadedModel, task: Task) -> list[Reply]:
    prompts, requests = Prompts(model, task, "prompt"), []
    for number, row in enumerate(prompts.read_rows()):
        found = prompts.requests(number, row)
        if not isinstance(found, list):
            raise UserError(f"{row.where}: {found}") from found
        requests += found
    prompts.log_warnings()
    return model.answer(requests)


def predict(model: LoadedModel, task: Task, output: str) -> int:
    """Returns the number of rows."""

    def open_job(writer: Writer) -> tuple[Prompts, Output]:
        prompts = Prompts(model, task, "input_file")
        return prompts, Predictions(model.renderer, AnswerColumns(task.output_column, prompts.sampling.n), writer)

    return answer_file(model, task, output, open_job)


def answer_file(
    model: LoadedModel, task: Task, output: str, open_job: Callable[[Writer], tuple[Prompts, Output]]
) -> int:
    """Returns the records written. On several hosts, all read the input and answer, and only the leader writes."""
    path = Path(output).expanduser()
    with fail_together():
        prompts, result = open_job(find_writer(path))
        input_files = [given.source.path for given in prompts.inputs if given.source.path]
        if is_leader():
            check_output_file(output, input_files, task.overwrite)
        rows = prompts.read_rows()
        if not prompts.audit.rows:
            raise UserError(f"{prompts.inputs[0].source.name} has no rows.")
        result.check_columns(rows)
        digest = _job_digest(model, _check_rows(prompts, rows, result)) + result.journal_tag
    if len(set(gather(digest))) > 1:
        raise UserError("The hosts differ in their keys, model or input_file. For a job on each, set num_processes=1.")
    prompts.log_warnings()
    warn_if_all_alike(prompts.sampling)

    with contextlib.ExitStack() as stack:
        journal, written = None, 0
        with fail_together():
            if is_leader():
                stack.enter_context(claimed(path))
                check_output_file(output, input_files, task.overwrite)
                journal = Journal(path.with_name(f"{path.name}.partial"), digest)
        _answer_rows(model, prompts, rows, result, journal)
        with fail_together():
            if journal:
                written = result.write(rows, journal, path)
                journal.path.unlink()
    return gather(written)[0]


def _check_rows(prompts: Prompts, rows: Rows, result: Output) -> str:
    """Refuses the first row that cannot be answered or written. Returns a digest of all requests."""
    digest = hashlib.sha256()
    with progress("Checking", prompts.audit.rows) as bar:
        for number, row in enumerate(rows):
            found = prompts.requests(number, row)
            if row.is_empty:
                prompts.audit.note("empty", f"{row.where}: the row is empty, and gets no prediction.")
            elif not isinstance(found, list):
                if not prompts.config.skip_bad_rows:
                    way_out = "skip_bad_rows=true leaves such rows with no prediction."
                    raise UserError(f"{row.where}: {found} ({way_out})") from found
                prompts.audit.note("bad", f"{row.where}: {found}")
            try:
                result.expect(row)
            except BadRow as error:
                raise UserError(f"{row.where}: {error}") from error
            digest.update(repr(found[0] if isinstance(found, list) else None).encode())
            bar.update()
    return digest.hexdigest()


def _job_digest(model: LoadedModel, requests_digest: str) -> str:
    """Changes with anything that could change an answer."""
    spec, checkpoint = model.spec, model.checkpoint
    adapter = spec.base.adapter and spec.base.adapter.files().fingerprint()
    weights = model_record(spec.base, spec.options), spec.options.dtype, adapter, checkpoint and checkpoint.digest()
    return hashlib.sha256(repr((weights, requests_digest)).encode()).hexdigest()


def _answer_rows(model: LoadedModel, prompts: Prompts, rows: Rows, result: Output, journal: Journal | None) -> None:
    """Adds the answers that the journal lacks. Only the leader has one."""
    done = Done(*gather(journal and journal.done)[0])
    if journal and done.size:
        log.info("Going on after the %d answers in %s.", done.size, journal.path)
    with progress("Answering", prompts.audit.rows * prompts.sampling.n, done.size) as bar:
        for answers in _new_answers(model, prompts, rows, result, done):
            with fail_together():
                for answer in answers:
                    if journal:
                        journal.add(answer)
                        bar.update()


def _new_answers(
    model: LoadedModel, prompts: Prompts, rows: Rows, result: Output, done: Done
) -> Iterator[list[Answer]]:
    """The answers that are not done, as soon as they have finished."""
    block: list[Request] = []
    n, count, tokens = prompts.sampling.n, 0, 0
    for number, row in enumerate(rows):
        missing = [each for each in range(number * n, (number + 1) * n) if not done.has(each)]
        if not missing:
            continue
        found, count = prompts.requests(number, row), count + len(missing)
        if isinstance(found, list):
            block += [request for request in found if not done.has(request.number)]
            tokens += len(found[0].tokens) * len(missing)
        else:
            yield list(map(Answer, missing))
        if count >= BLOCK_ROWS or tokens >= BLOCK_TOKENS:
            yield from _block_answers(model, block, result)
            block, count, tokens = [], 0, 0
    yield from _block_answers(model, block, result)


def _block_answers(model: LoadedModel, block: list[Request], result: Output) -> Iterator[list[Answer]]:
    requests = {request.number: request for request in block}
    for ended in model.finished(block) if block else ():
        yield [result.as_answer(requests[x.number], x) for x in ended]
