"""Finding the header of a table of training data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sft.data.dialects import pairs, records
from sft.data.dialects.images import RecordImages, caption_column
from sft.data.dialects.prompt_template import read_template
from sft.data.dialects.shapes import unknown_shape
from sft.data.files.reading import column_name
from sft.rendering.conversation import BadRow


@dataclass(frozen=True)
class TrainingHeader:
    """A `tables.Header` that names the columns of some dialect, or those that the user chose."""

    chosen: Sequence[str]
    """`train_data_columns` or `eval_data_columns`."""
    prompt_template: str | None = None
    keeps_cells: bool = False
    images: RecordImages = field(default_factory=RecordImages)

    def fits(self, cells: Sequence[Any]) -> bool:
        columns = [column_name(cell) for cell in cells]
        if (template := read_template(self.prompt_template)) and template.is_for(columns):
            return template.fits(columns)
        if not self.chosen and (pairs.reply_columns(columns) or self._has_captions(columns)):
            return True
        try:
            return records.fits(columns, self.chosen)
        except BadRow:
            # The columns fit several shapes, which reading the first record reports.
            return True

    def find(self, top: Sequence[Sequence[Any]]) -> int | None:
        widest = 0
        for index, cells in enumerate(top):
            names = [column_name(cell) for cell in cells if str(cell).strip()]
            if self.fits(cells) and not self._is_data(names, widest):
                return index
            widest = max(widest, len(names))
        return None

    def no_header(self, columns: Sequence[str]) -> str:
        template = read_template(self.prompt_template)
        return template.misfit(columns) if template else unknown_shape(columns, self.chosen)

    def _has_captions(self, columns: list[str]) -> bool:
        return caption_column(columns, self.images.columns(columns)) is not None

    def _is_data(self, names: list[str], widest_above: int) -> bool:
        """One known word, such as `text`, under a row as wide as its own is a cell of the data, and no header."""
        if self.chosen or self.prompt_template or self._has_captions(names) or not 1 < len(names) <= widest_above:
            return False
        return any(self.fits([name]) for name in names) and not self._names_a_pair(names)

    def _names_a_pair(self, names: list[str]) -> bool:
        return self.fits([name for name in names if name != "text"]) or any(map(records.LABEL_COLUMNS.fullmatch, names))
