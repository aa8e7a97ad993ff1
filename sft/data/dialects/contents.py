"""From a record, as a source gives it, to what is learned from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from sft.data.dialects import pairs, records
from sft.data.dialects.fields import RecordNotes
from sft.data.dialects.images import IMAGE_MARK, RecordImages, caption_column
from sft.data.dialects.prompt_template import read_template
from sft.data.dialects.shapes import TURN_COLUMNS
from sft.data.dialects.transcripts import transcript_turns, unwrap_prompt
from sft.data.files.json_rows import check_limits
from sft.data.files.reading import column_name
from sft.rendering.conversation import BadRow, Conversation

Contents = Sequence[Conversation | records.Tokenized | str]


def read_contents(
    record: Any,
    chosen: Sequence[str],
    is_pair: bool,
    notes: RecordNotes,
    prompt_template: str | None = None,
    generation_prompt: str = "",
    images: RecordImages | None = None,
) -> Contents:
    """A pair's two conversations, or else one content. Empty if the record is marked as not to learn.

    `chosen` is `train_data_columns`. `generation_prompt` is what the model's template adds to ask for a reply.
    """
    if isinstance(record, BadRow):
        raise record
    if not isinstance(record, Mapping):
        raise BadRow(f'a row must be an object, such as {{"messages": [...]}}, not a {type(record).__name__}.')
    cells = {column_name(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise BadRow(f"two of the columns {', '.join(map(str, record))} differ only in case or spaces.")
    images, template = images or RecordImages(), read_template(prompt_template)
    shown = [*map(column_name, chosen), *(template.columns if template else ())]
    cells, image_columns, given = images.take(cells, shown, notes)
    if not (chosen or image_columns):
        images.refuse_unseen(cells)
    if not cells and given:
        raise BadRow(
            "the image has no label or reply. Add a column, or put each class's images in a folder of its own."
        )
    if image_columns and not (is_pair or template) and (reply := _caption(cells, image_columns, shown)):
        cells, chosen = cells | {image_columns[0]: IMAGE_MARK * len(given)}, (image_columns[0], reply)
    check_limits(cells)
    contents = _read_cells(cells, chosen, is_pair, notes, prompt_template, generation_prompt)
    if given and not all(isinstance(content, Conversation) for content in contents):
        raise BadRow(f"{image_columns[0]} has an image, so the row needs a prompt and a reply, or turns.")
    column = given if image_columns else None
    contents = [images.place(x, column) if isinstance(x, Conversation) else x for x in contents]
    notes.columns = dict.fromkeys(image_columns, "image") | notes.columns
    replies = [weight for x in contents if isinstance(x, Conversation) for weight in x.weights.values()]
    if {notes.weight, *replies} - {0, 1}:
        notes.kinds.add("weighted")
    return contents


def _caption(cells: dict[str, Any], image_columns: Sequence[str], chosen: Sequence[str]) -> str | None:
    """The column of the reply, if the images are the whole prompt."""
    if not chosen:
        return caption_column(cells, image_columns)
    name = chosen[0]
    is_text = name in cells and name not in TURN_COLUMNS and records.as_turns(name, cells[name]) is None
    return name if len(chosen) == 1 and is_text else None


def _read_cells(
    cells: dict[str, Any],
    chosen: Sequence[str],
    is_pair: bool,
    notes: RecordNotes,
    prompt_template: str | None,
    generation_prompt: str,
) -> Contents:
    read = pairs.read_pair if is_pair else _read_single
    if not (template := read_template(prompt_template)):
        return read(cells, chosen, notes, generation_prompt)
    if not template.is_for(cells):
        return read(cells, (), notes, generation_prompt)

    sources = template.sources(cells, chosen, is_pair)
    standard = ["prompt", *(name for name in sources if name != "system")] if chosen else ()
    contents = read(template.standard_record(cells, sources, notes), standard, notes, generation_prompt)
    roles = {sources.get(name, name): role for name, role in notes.columns.items() if name != "prompt"}
    notes.columns = roles | dict.fromkeys(template.columns, "template")
    return contents


def _read_single(cells: dict[str, Any], chosen: Sequence[str], notes: RecordNotes, generation_prompt: str) -> Contents:
    if not chosen and (names := pairs.reply_columns(cells) or pairs.rejected_columns(cells)):
        raise BadRow(
            f"the row is a preference pair, since it has {' and '.join(names)}. Add use_dpo=true, or name the columns "
            "to learn from in train_data_columns."
        )
    if not chosen and "instruction" in cells and (ranked := pairs.ranked_replies(cells)) and not ranked[1][2:]:
        notes.kinds.add("two_replies")
    if len(chosen) == 1 and (name := column_name(chosen[0])) == "chosen" and isinstance(cells.get(name), str):
        cells = cells | {name: transcript_turns(cells[name]) or cells[name]}
    content = records.read_record(cells, chosen, notes)
    if isinstance(content, Conversation) and "prompt" in notes.columns.values():
        content = unwrap_prompt(content, generation_prompt, notes)
    return [] if content is None else [content]
