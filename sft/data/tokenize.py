"""From records to tokens and their weights."""

import copy
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from sft.config.schema import DataKeys
from sft.data import examples, holdout
from sft.data.audit import Audit
from sft.data.dialects.contents import read_contents
from sft.data.dialects.fields import RecordNotes
from sft.data.dialects.formatting import Formatter, format_record, load_formatter
from sft.data.dialects.header import TrainingHeader
from sft.data.dialects.images import RecordImages
from sft.data.dialects.records import Tokenized
from sft.data.dialects.values import LARGEST_WEIGHT
from sft.data.examples import WeightedTokens
from sft.data.files.images import ImageReader
from sft.data.files.paragraphs import Unfinished
from sft.data.files.sources import Source
from sft.data.lengths import text as plain_text
from sft.data.lengths.fitting import Kept, fit_pair, fit_sequences, join_branches
from sft.data.lengths.limits import Limits
from sft.data.lengths.text import TextPart
from sft.data.sequences import ConversationEncoder
from sft.errors import UserError
from sft.rendering.conversation import BadRow, Conversation, strings_in
from sft.rendering.images import Tiles
from sft.rendering.renderer import Rendered, Renderer

ITEMS_PER_CALL, CHARACTERS_PER_CALL = 256, 2**19
# How many of the first records are decoded again, to check the tokenizer.
CHECKED_RECORDS = 64


@dataclass(frozen=True)
class _Item:
    """A record, or a part of a long text, on its way to the tokenizer."""

    number: int
    sides: Sequence[Rendered | Tokenized | TextPart]
    """A pair has two, and anything else one."""
    contents: Sequence[Conversation | Tokenized | str]
    """What each side was made from."""
    weight: float
    notes: set[str]
    """Keys of `audit.NOTES` that are counted already."""
    record: int
    groups: tuple[int, ...]

    @property
    def texts(self) -> list[str]:
        def text(side: Rendered | Tokenized | TextPart) -> str:
            if isinstance(side, TextPart):
                return side.before + side.text
            return side.text if isinstance(side, Rendered) else ""

        return list(map(text, self.sides))


class Tokenization:
    """One pass over some sources. Records are streamed, so memory does not grow with the data."""

    def __init__(
        self,
        renderer: Renderer,
        config: DataKeys,
        chosen: Sequence[str] = (),
        limits: Limits | None = None,
        formatter: Formatter | None = None,
    ) -> None:
        """`chosen` is `train_data_columns` or `eval_data_columns`."""
        self.audit = Audit()
        self.columns: dict[str, str] = {}
        """The role of each column that was read."""
        self._runs: list[tuple[int, float]] = []
        renderer, self._system_prompt = copy.copy(renderer), renderer.system_prompt  # A source may have its own.
        self._renderer, self._tokenizer, self._config, self._chosen = renderer, renderer.tokenizer, config, chosen
        self._limits, self._checked = limits or Limits.of(config), 0
        self._learns_all = not (config.sft_train_on_completion_only or config.use_dpo)
        self._may_branch = self._limits.may_branch and config.sft_train_on_completion_only and not config.use_dpo
        self._encoder = ConversationEncoder(renderer, self._limits.sequence, self._learns_all, self._may_branch)
        reader, refused_by = ImageReader(config.data_cache_dir), "streaming=true" if config.streaming else None
        self._images = RecordImages(renderer.processor, config.train_image_column, reader, refused_by=refused_by)
        added = self._tokenizer.added_tokens_decoder.values()
        self._special = _any_of([token.content for token in added if token.special])
        self._added = _any_of([token.content for token in added if token.content.strip()])
        probe = self._tokenizer("a")["input_ids"]
        self._bos = self._tokenizer.bos_token if probe[0] == self._tokenizer.bos_token_id else ""
        self._bos_id = self._tokenizer.bos_token_id if self._bos else None
        self._vocab_size, self._formatter = len(self._tokenizer), formatter or load_formatter(config)

    @property
    def weight_runs(self) -> np.ndarray:
        """`Examples.weight_runs`, for all that was written."""
        return np.array(self._runs, examples.WEIGHT_RUN)

    @property
    def tiles(self) -> Tiles:
        """`Examples.tiles`, for all that was written."""
        return self._encoder.tiles

    @property
    def has_read_images(self) -> bool:
        """Also true if they were all bad."""
        return self._images.reader.was_used

    def write(self, sources: Sequence[Source], output: BinaryIO) -> np.ndarray:
        """Writes the tokens of the records that are kept, and returns their index."""
        parts, start = [np.empty(0, examples.INDEX)], 0
        for source_number, source in enumerate(sources):
            for batch in _batches(self._render(source)):
                entries = []
                for item, found in self._tokenize(source, batch):
                    side = item.sides[0]
                    is_text = isinstance(side, TextPart)
                    has_tools = isinstance(item.contents[0], Conversation) and item.contents[0].has_tools
                    for piece, kept in enumerate(found):
                        encoded, runs = examples.encode(kept.ids, kept.weights > 0), examples.weight_runs(kept.weights)
                        output.write(encoded.tobytes())
                        sizes = len(encoded), kept.uncut_length, (encoded < 0).sum(), kept.second, kept.shared
                        sizes += kept.is_branch, kept.branch_tokens, len(self._runs), len(runs)
                        self._runs += runs.tolist()
                        place = source_number, item.number, examples.digest(encoded, runs)
                        continues = piece > 0 or (is_text and bool(side.before))
                        entries.append((start, *sizes, *place, is_text, continues, item.record, item.groups, has_tools))
                        start += len(encoded)
                parts.append(np.array(entries, examples.INDEX))
        return np.concatenate(parts)

    def _tokenize(self, source: Source, batch: list[_Item]) -> Iterator[tuple[_Item, list[Kept]]]:
        """Yields each item with its examples. The tokenizer is called once for the batch."""
        encodings = iter(self._encoder.encode([text for item in batch for text in item.texts]))
        for item in batch:
            where, own = f"{source.name}:{item.number}", [next(encodings) for _ in item.sides]
            try:
                kept = self._examples(item, own, where)
            except BadRow as error:
                self._refuse(where, error)
                continue
            yield item, kept

    def _examples(self, item: _Item, encodings: list[Any], where: str) -> list[Kept]:
        sequences, notes = [], set()
        for side, content, encoding in zip(item.sides, item.contents, encodings, strict=True):
            sequences += self._sequences(side, content, encoding, notes, where)
        sequences = [replace(sequence, weights=sequence.weights * np.float32(item.weight)) for sequence in sequences]
        shares = self._config.shares_prefixes
        if self._config.use_dpo:
            kept = fit_pair(sequences, self._limits, shares, self.audit, where)
        else:
            kept = fit_sequences(sequences, self._limits, self.audit, where)
        for kind in notes - item.notes:
            self.audit.note(kind, where)
        if any(example.is_branch for example in kept):
            return join_branches(kept, self._limits.longest_row if shares else 0)
        return kept

    def _sequences(
        self, side: Rendered | Tokenized | TextPart, content: Any, encoding: Any, notes: set[str], where: str
    ) -> list[WeightedTokens]:
        if isinstance(side, TextPart):
            return self._text_pieces(side, encoding.ids, where)
        if isinstance(side, Tokenized):
            return [WeightedTokens(side.ids, side.mask.astype(np.float32))]
        self._check_restored(side.text, encoding.ids, where)
        if not self._config.use_dpo:
            return self._encoder.sequences(content, side, encoding, notes)
        notes.update(side.notes)
        return [self._encoder.weighted(content, side, encoding)]

    def _text_pieces(self, part: TextPart, ids: list[int], where: str) -> list[WeightedTokens]:
        if part.before:
            ids = plain_text.continuing_ids(part, ids, self._encoder.encode, self._bos_id)
        else:
            self._check_restored(part.text, ids, where)
        whole = np.array(ids, np.int32)
        pieces = list(plain_text.pieces(whole, self._limits.text, self._bos_id)) or [whole]
        return [WeightedTokens(piece, np.ones(len(piece), np.float32)) for piece in pieces]

    def _render(self, source: Source) -> Iterator[_Item]:
        before, opening = "", 0  # The text of an unfinished record, and the group of its paragraph.
        template, header = self._config.prompt_template, self._renderer.template.header
        images = self._images.beside(source.path)
        chosen = self._chosen if source.columns is None else source.columns
        self._renderer.system_prompt = self._system_prompt if source.system_prompt is None else source.system_prompt
        for number, record in source.records(TrainingHeader(chosen, template, images=images), self.audit.note):
            self.audit.rows += 1
            where, notes = f"{source.name}:{number}", RecordNotes()
            try:
                cells, columns = format_record(self._formatter, record) if self._formatter else (record, chosen)
                contents = read_contents(cells, columns, self._config.use_dpo, notes, template, header, images)
                sides = [self._render_content(content, notes) for content in contents]
            except BadRow as error:
                self._refuse(where, error)
                before = ""
                continue
            for kind in notes.kinds if sides else {"unwanted"}:
                self.audit.note(kind, where)
            for what, key in notes.unused:
                self.audit.note_unused(what, key)
            for column, role in notes.columns.items():
                self.columns.setdefault(column, role)
            if not sides:
                continue
            content = contents[0]
            digests = holdout.record_digest(record, content), holdout.group_keys(content)
            item = _Item(number, sides, contents, notes.weight, notes.kinds, *digests)
            if not isinstance(content, str):
                yield item
                continue
            opening, goes_on = opening if before else item.groups[0], isinstance(record, Unfinished)
            for part in plain_text.parts(self._plain_text(content, not before, not goes_on), before):
                yield replace(item, sides=[part], groups=(opening, *item.groups[1:]))
            before = content if goes_on else ""

    def _refuse(self, where: str, error: BadRow) -> None:
        if not self._config.skip_bad_rows:
            # An earlier note, such as a sheet that was left out, may explain the error.
            message = f"{where}: {error} (skip_bad_rows=true skips and counts such rows.)"
            raise UserError("\n".join([message, *self.audit.warnings()])) from error
        self.audit.note("bad", f"{where}: {error}")

    def _render_content(self, content: Conversation | Tokenized | str, notes: RecordNotes) -> Rendered | Tokenized:
        if self._renderer.system_prompt and not isinstance(content, Conversation):
            notes.kinds.add("no_system_prompt")
        if isinstance(content, Tokenized):
            if outside := [token for token in content.ids.tolist() if not 0 <= token < self._vocab_size]:
                raise BadRow(f"input_ids has {outside[0]}, but the tokenizer has {self._vocab_size} tokens.")
            return replace(content, mask=content.mask | self._learns_all)
        if isinstance(content, str):
            item = Rendered(content, [])
        else:
            item = self._renderer.render(content, may_branch=self._may_branch)
        reply_weights = content.weights.values() if isinstance(content, Conversation) else ()
        if notes.weight * max(reply_weights, default=1) > LARGEST_WEIGHT:
            raise BadRow(f"the row's weight times a reply's must be at most {LARGEST_WEIGHT:.0e}.")
        texts = list(strings_in(content.messages)) if isinstance(content, Conversation) else [content]
        if any(not text.isascii() and re.search("[\ud800-\udfff]", text) for text in (item.text, *texts)):
            raise BadRow("the text holds half of a character (a lone surrogate escape).")
        if any(map(self._special.search, texts)):
            notes.kinds.add("special_text")
        return item

    def _plain_text(self, text: str, opens: bool, closes: bool) -> str:
        """The text with one BOS if it opens a document, and one stop token if it closes one."""
        eos = self._tokenizer.eos_token or ""
        text = self._bos + text.removeprefix(self._bos) if opens else text
        if not closes:
            return text
        stops = tuple(filter(None, (eos, self._renderer.template.stop.strip())))
        return text.rstrip() if text.rstrip().endswith(stops) else text.removesuffix(eos) + eos

    def _check_restored(self, text: str, ids: list[int], where: str) -> None:
        if self._checked < CHECKED_RECORDS:
            self._checked += 1
            if self._comparable(self._renderer.decode(ids)) != self._comparable(text):
                self.audit.note("not_restored", f"{where}, which decodes to {self._renderer.decode(ids)[:200]!r}")

    def _comparable(self, text: str) -> list[str]:
        """The words of a text, without what tokenizers change on purpose: Unicode forms, and space at added tokens."""
        return unicodedata.normalize("NFKC", self._added.sub(r" \g<0> ", text)).split()


def _batches(items: Iterator[_Item]) -> Iterator[list[_Item]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += sum(map(len, item.texts))
        if len(batch) == ITEMS_PER_CALL or characters >= CHARACTERS_PER_CALL:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """A pattern that finds any of the texts, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")
