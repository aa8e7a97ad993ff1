"""Rows whose replies are sampled: each one's prompt, the reference that it may have, and its columns for a reward."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sft.data.dialects import records
from sft.data.dialects.prompts import PromptHeader
from sft.data.dialects.turns import read_conversation, role_of
from sft.data.dialects.values import as_content, is_empty
from sft.data.files.reading import column_name
from sft.data.prompts import Row
from sft.rendering.conversation import BadRow, Conversation, Message
from sft.rendering.renderer import Renderer

# The first of these that a row has is its reference. After them come the names of labels.
REFERENCE_COLUMNS = (
    *("completion", "output", "response", "answer", "assistant", "reply", "output_text"),
    *("solution", "reference", "ground_truth", "chosen"),
)


@dataclass(frozen=True)
class Problem:
    where: str
    """The row's `file:line`."""
    conversation: Conversation
    tokens: Sequence[int]
    is_chat: bool
    """Whether the row gives its prompt as turns, and not as text."""
    cells: Mapping[str, Any]
    reference: str | None
    """The right reply as the chat template writes it, without the stop token."""

    @classmethod
    def of(
        cls, row: Row, prompt: Conversation, tokens: Sequence[int], renderer: Renderer, needs_reference: bool
    ) -> "Problem":
        """`prompt` and `tokens` are the row's. Raises `BadRow` if it lacks a reference that is needed."""
        cells = row.trained_cells()
        try:
            reference = _written(renderer, prompt, _reference(row))
        except BadRow:
            if needs_reference:
                raise
            reference = None  # The user's function reads the columns by rules of its own.
        is_chat = not row.columns.template and _prompt_turns(row) is not None
        return cls(row.where, prompt, array("i", tokens), is_chat, cells, reference)


def reference_column(row: Row) -> str | None:
    """The lower-cased name of the column with the row's reference. None if there is none, or if its turns end in it."""
    names = [name for name in map(column_name, row.cells) if not row.columns.uses(name)]
    if named := [name for name in _named_replies(row.header) if name in names]:
        return named[0]
    if _ends_in_reply(_prompt_turns(row)):
        return None
    known = [name for name in REFERENCE_COLUMNS if name in names][:1]
    found = known or [name for name in names if records.LABEL_COLUMNS.fullmatch(name)]
    return found[0] if len(found) == 1 else None


def _named_replies(header: PromptHeader) -> list[str]:
    names_a_reply = header.chosen and (header.chosen[1:] or header.prompt_template)
    chosen = [column_name(header.chosen[-1])] if names_a_reply else []
    return chosen + [name for name, role in header.trained.items() if role == "reply"]


def _reference(row: Row) -> Message:
    if column := reference_column(row):
        if is_empty(cell := _cell(row, column)):
            raise BadRow(f"{column} is empty, so there is no reference to score against.")
        turns = records.as_turns(column, cell) or [{"role": "assistant", "content": as_content(cell, column)}]
    else:
        turns = _prompt_turns(row)
    if not (turns and _ends_in_reply(turns)):
        raise BadRow(
            f"a built-in score needs a reference, and none is known among the columns {', '.join(row.cells)}. Name it, "
            "as in train_data_columns=PROMPT,REFERENCE, or give a reward of your own, as file.py:function."
        )
    return read_conversation(turns).messages[-1]


def _written(renderer: Renderer, prompt: Conversation, reply: Message) -> str:
    """Through the template, so that it is parsed as a sampled reply is."""
    rendered = renderer.render(Conversation([*prompt.messages, reply], prompt.tools), only_last=True)
    return rendered.text[slice(*rendered.spans[-1])].removesuffix(
        renderer.template.stop or renderer.tokenizer.eos_token
    )


def _prompt_turns(row: Row) -> list[Any] | None:
    name = row.columns.prompt
    cell = _cell(row, name)
    if row.columns.may_hold_request and isinstance(cell, Mapping):
        cell = cell.get("messages", cell)
    return records.as_turns(name, cell)


def _ends_in_reply(turns: list[Any] | None) -> bool:
    return bool(turns) and role_of(turns[-1]) == "assistant"


def _cell(row: Row, name: str) -> Any:
    return next((cell for key, cell in row.trained_cells().items() if column_name(key) == name), None)
