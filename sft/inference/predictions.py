"""The columns that predict adds to its rows, and writing them."""

import abc
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sft.data.files.writing import Record, Writer
from sft.data.prompts import Row, Rows
from sft.errors import UserError
from sft.inference.journal import Answer, Journal
from sft.inference.model import warn_of_cut
from sft.inference.replies import Reply
from sft.inference.sequence import Completion, Request
from sft.rendering.conversation import BadRow
from sft.rendering.renderer import Renderer
from sft.storage.outputs import staged

TEXT, FINISH_REASON = "", "finish_reason"
# Each gets a column if any answer has it.
PARTS = ("content", "reasoning_content", "logprobs")


class Output(abc.ABC):
    """What a job that answers a file makes of the answers."""

    journal_tag = ""
    """Tells apart the journals of jobs that keep other things of the same replies."""

    def check_columns(self, rows: Rows) -> None:  # noqa: B027 (optional)
        """Called before any row is answered."""

    def expect(self, row: Row) -> None:  # noqa: B027 (optional)
        """Called for each row before any is answered. May raise `BadRow`."""

    @abc.abstractmethod
    def as_answer(self, request: Request, completion: Completion) -> Answer:
        """What the journal keeps of a reply."""

    @abc.abstractmethod
    def write(self, rows: Rows, journal: Journal, path: Path) -> int:
        """Returns the number of records."""


def as_answer(reply: Reply, completion: Completion) -> Answer:
    """A reply with calls is their JSON, and its words are then a part."""
    text, parts = reply.message["content"], {"reasoning_content": reply.message["reasoning_content"]}
    if calls := [call["function"] for call in reply.message["tool_calls"]]:
        text, parts["content"] = json.dumps(calls, ensure_ascii=False), text
    if reply.logprobs is not None:
        parts["logprobs"] = json.dumps(list(map(_brief, reply.logprobs)), ensure_ascii=False)
    present = {name: part for name, part in parts.items() if part}
    return Answer(completion.number, text, completion.finish_reason, len(completion.tokens), present)


def _brief(entry: dict) -> dict:
    others = {"top_logprobs": list(map(_brief, entry["top_logprobs"]))} if entry.get("top_logprobs") else {}
    return {"token": entry["token"], "logprob": entry["logprob"], **others}


class AnswerColumns:
    """The first of a row's `n` answers is in `name`, the second in `name_2`, and so on. Its parts are named alike."""

    def __init__(self, name: str, n: int) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise UserError(f"output_column={name!r}: give the name of a new column.")
        self.n, self._name = n, name
        self._suffixes = ["", *(f"_{index}" for index in range(2, n + 1))]

    def check_free(self, row: Row) -> None:
        for column in (self._name + suffix for suffix in self._suffixes):
            if column in row.cells:
                raise UserError(f"{row.where}: there is already a column named {column}. Set another output_column.")

    def names(self, journal: Journal, existing: Collection[str]) -> dict[str, tuple[int, str]]:
        """Each new column, with the answer and the part that it holds."""
        parts = [part for part in PARTS if part in journal.parts] + ([FINISH_REASON] if journal.has_cut_answer else [])
        taken, columns = {*existing, *(self._name + suffix for suffix in self._suffixes)}, {}
        for index, suffix in enumerate(self._suffixes):
            columns[self._name + suffix] = index, TEXT
            for part in parts:
                column = part + suffix
                while column in taken:
                    column = f"{self._name}_{column}"
                columns[column] = index, part
        return columns


class Predictions(Output):
    """Each row as it was, with further columns."""

    def __init__(self, renderer: Renderer, columns: AnswerColumns, writer: Writer) -> None:
        self._renderer, self._columns, self._writer = renderer, columns, writer

    def expect(self, row: Row) -> None:
        self._columns.check_free(row)
        self._writer.expect(row.cells, row.types)

    def as_answer(self, request: Request, completion: Completion) -> Answer:
        return as_answer(Reply.of(self._renderer, request, completion), completion)

    def write(self, rows: Rows, journal: Journal, path: Path) -> int:
        added, n = self._columns.names(journal, rows.columns), self._columns.n
        write_whole(self._writer, _answered(rows, journal, n, added), list(added), path, journal)
        return journal.done.size // n


def write_whole(writer: Writer, records: Iterable[Record], added: list[str], path: Path, journal: Journal) -> None:
    try:
        with staged(path) as new:
            writer.write(records, added, new)
    except BadRow as error:
        way_out = f"To keep the answers, rename {journal.path.name} to the new output's name with .partial added."
        raise UserError(f"output={path}: {error} {way_out}") from error


def _answered(rows: Rows, journal: Journal, n: int, added: dict[str, tuple[int, str]]) -> Iterator[Record]:
    """Each row with its answers. After the last, it warns of those that were cut."""
    cut, first_cut, in_order = 0, (0, ""), journal.in_order()
    by_row = iter(lambda: list(itertools.islice(in_order, n)), [])
    for row, answers in zip(rows, by_row, strict=True):
        for answer in answers:
            if answer.finish_reason == "length":
                first_cut = first_cut if cut else (answer.tokens, row.where)
                cut += 1
        cells = [{TEXT: x.text, FINISH_REASON: x.finish_reason, **(x.parts or {})} for x in answers]
        yield {**row.cells, **{column: cells[index].get(part) for column, (index, part) in added.items()}}
    if cut:
        warn_of_cut(cut, *first_cut)
