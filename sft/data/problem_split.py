"""The data of a run that samples its replies: a split whose examples are prompts, each a row of its own."""

import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sft.config.schema import BatchKeys, Config, RlConfig
from sft.data import examples, holdout
from sft.data.audit import Audit
from sft.data.batching.row_length import doubled_to_hold
from sft.data.batching.split import Split
from sft.data.dialects.images import NO_COLUMN, RecordImages
from sft.data.dialects.prompts import CONVERSATION_COLUMNS, USUAL_ROLES, PromptHeader
from sft.data.dialects.records import ROW_WEIGHTS
from sft.data.dialects.values import is_empty
from sft.data.examples import Examples
from sft.data.files.inputs import as_input
from sft.data.files.reading import column_name
from sft.data.files.sources import Source
from sft.data.lengths.limits import Limits
from sft.data.problems import Problem, reference_column
from sft.data.prompts import Row, Rows, check_record, prompt_tokens
from sft.errors import UserError
from sft.rendering.conversation import BadRow
from sft.rendering.renderer import Renderer

# Beyond this many tokens, a group with a short prompt goes on in another row, and no longer one is compiled.
LONG_ROW = 8192
MEDIA_COLUMNS = re.compile(r"(image|audio|video)(s|_urls?|_paths?)?")


@dataclass(frozen=True)
class ProblemSplit(Split):
    problems: Mapping[tuple[int, int], Problem] = field(default_factory=dict)
    """By `Examples.place`."""
    rl: RlConfig = field(default_factory=RlConfig)
    limits: Limits = field(default_factory=Limits)

    def problem(self, number: int) -> Problem:
        return self.problems[self.examples.place(number)]

    def room(self, problem: Problem) -> int:
        """The most tokens that a reply may have."""
        return min(self.rl.max_new_tokens, self.limits.sequence - len(problem.tokens))

    @functools.cached_property
    def all_columns(self) -> list[str]:
        return list(dict.fromkeys(key for problem in self.problems.values() for key in problem.cells))

    @functools.cached_property
    def row_lengths(self) -> list[int]:
        """Only the longest, which holds a whole group. `GroupLayout` takes shorter ones where they do."""
        prompt, reply = int(self.examples.index["length"].max()), self.rl.max_new_tokens
        group = min(prompt + self.rl.num_generations * reply, max(LONG_ROW, 2 * (prompt + reply)))
        return [min(doubled_to_hold(self.packing.capacity, group), self.limits.longest_row)]

    def describe(self) -> str:
        lengths = self.examples.index["length"]
        text = f"{self.name}: {len(lengths):,} prompts of {lengths.min():,} to {lengths.max():,} tokens"
        references = [name for name, role in self.columns.items() if role == "reply"]
        return f"{text}, with their references in {', '.join(references)}" if references else text

    def describe_updates(self, config: BatchKeys, devices: int) -> str:
        prompts = round(config.per_device_batch_size * devices) * config.gradient_accumulation_steps
        updates = math.ceil(len(self.rows) / prompts) * self.rl.num_iterations
        return (
            f"On {devices} device(s), an update samples {self.rl.num_generations} replies to each of {prompts:,} "
            f"prompt(s), and an epoch makes {updates:,} update(s)"
        )


class ProblemReader:
    """One pass over the sources of a split."""

    def __init__(self, renderer: Renderer, config: Config, chosen: Sequence[str], limits: Limits) -> None:
        """`chosen` is `train_data_columns` or `eval_data_columns`."""
        self._renderer, self._config, self._chosen, self._limits = renderer, config, chosen, limits
        self.audit = Audit()
        self.columns: dict[str, str] = {}
        """The role of each column that was read."""
        self.problems: dict[tuple[int, int], Problem] = {}

    def read(self, sources: Sequence[Source]) -> Examples:
        for source_number, source in enumerate(sources):
            renderer = self._renderer.with_system_prompt(source.system_prompt)
            for row in self._rows(source):
                try:
                    problem = self._problem(row, renderer)
                except BadRow as error:
                    self._refuse(row.where, error)
                else:
                    self.problems[source_number, int(row.where.rpartition(":")[2])] = problem
        return self._examples(tuple(source.name for source in sources))

    def _rows(self, source: Source) -> Iterator[Row]:
        chosen, records = self._chosen if source.columns is None else source.columns, []
        for number, record in source.records(self._header(chosen, ()), self.audit.note):
            try:
                check_record(record)
                records.append((number, record))
            except BadRow as error:
                self.audit.rows += 1
                self._refuse(f"{source.name}:{number}", error)
        names = {column_name(key) for _, record in records for key in record}
        if weights := names.intersection(ROW_WEIGHTS):
            self.audit.note("weights", f"The column {weights.pop()} weights no prompt. Only a reward function gets it.")
        in_memory = as_input(replace(source, records=lambda header, note: iter(records)))
        return iter(Rows([in_memory], self._header(chosen, names), self.audit))

    def _header(self, chosen: Sequence[str], names: Collection[str]) -> PromptHeader:
        """Reads a file with these columns as training on its replies would. As in TRL, `prompt` outranks any other."""
        roles = {}
        if chosen or ("prompt" in names and not self._config.prompt_template):
            roles = {name: role for name, role in USUAL_ROLES.items() if name in names}
            roles = (
                {k: role for k, role in roles.items() if role != "input"} if chosen else roles | {"prompt": "prompt"}
            )
        templates = self._config.prompt_template, self._renderer.template.header
        key = "reward" if self._config.reward else "distill_on_policy"
        images = RecordImages(self._renderer.processor, self._config.train_image_column, refused_by=key)
        return PromptHeader(roles, chosen, None, False, *templates, key="train_data_columns", images=images)

    def _problem(self, row: Row, renderer: Renderer) -> Problem:
        for key, cell in row.cells.items() if NO_COLUMN not in self._config.train_image_column else ():
            if MEDIA_COLUMNS.fullmatch(column_name(key)) and not is_empty(cell):
                raise BadRow(
                    f"the row has {key}, but reward and distill_on_policy take only prompts of text. "
                    f"train_image_column={NO_COLUMN} trains on the text alone."
                )
        prompt = row.prompt()
        tokens = prompt_tokens(renderer, prompt)
        if len(tokens) >= (limit := self._limits.sequence):
            if self._limits.cuts and limit == self._limits.longest_row:
                raise BadRow(f"the prompt has {len(tokens):,} tokens, so max_target_length={limit} leaves no room.")
            raise BadRow(self._limits.why_too_long("the prompt", len(tokens), limit))
        problem = Problem.of(row, prompt, tokens, renderer, self._config.needs_references)
        if self._limits.sequence - len(tokens) < self._config.rl.max_new_tokens:
            room = f"max_target_length or the context leaves a reply {limit - len(tokens):,} tokens"
            self.audit.note("short", f"{row.where}: {room}, and not rl.max_new_tokens.")
        self._note_columns(row)
        return problem

    def _note_columns(self, row: Row) -> None:
        read = row.columns
        roles = {read.prompt: "turns" if read.prompt in CONVERSATION_COLUMNS else "prompt"}
        roles = dict.fromkeys(read.template.columns, "template") if read.template else roles
        reference = reference_column(row)
        self.columns = roles | dict(read.context) | ({reference: "reply"} if reference else {}) | self.columns

    def _refuse(self, where: str, error: BadRow) -> None:
        if not self._config.skip_bad_rows:
            raise UserError(f"{where}: {error} (skip_bad_rows=true skips and counts such rows.)") from error
        self.audit.note("bad", f"{where}: {error}")

    def _examples(self, names: tuple[str, ...]) -> Examples:
        index, start = np.zeros(len(self.problems), examples.INDEX), 0
        for entry, (place, problem) in zip(index, self.problems.items(), strict=True):
            entry["start"], entry["length"], entry["uncut_length"] = start, len(problem.tokens), len(problem.tokens)
            entry["source"], entry["row"] = place
            entry["record"] = holdout.record_digest(problem.cells)
            # A reward may read any column, so each is part of what a run trains on.
            entry["digest"] = examples.digest(np.array(problem.tokens, np.int32)) ^ int(entry["record"])
            entry["groups"] = holdout.group_keys(problem.conversation)
            start += len(problem.tokens)
        tokens = [np.array(problem.tokens, np.int32) for problem in self.problems.values()]
        return Examples(np.concatenate([np.empty(0, np.int32), *tokens]), index, names)
