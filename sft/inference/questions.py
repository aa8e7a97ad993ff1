"""The prompts and the references in tokenized eval data."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sft.data.batching.split import Split
from sft.errors import UserError
from sft.metrics.answers import Answer, Reply
from sft.rendering.renderer import Renderer
from sft.rendering.template import TOKEN_LIKE

log = logging.getLogger(__name__)


class Question(NamedTuple):
    prompt: list[int]
    reference: list[int]
    """Without its stop token."""
    expected: Reply
    """What the reference says."""
    example: int
    """The number of the eval example that begins with the prompt and the reference."""
    counts_for_text: bool = True
    counts_for_calls: bool = False
    max_new_tokens: int = 0


def call_mark(renderer: Renderer) -> str:
    """The text that opens a tool call. Empty if the template has no calls."""
    opening = renderer.parse_text(renderer.call_opening() or "")["content"].strip()
    token = TOKEN_LIKE.search(opening)
    return token[0] if token else opening


class QuestionReader:
    """A question is an example up to one of its learned replies. A record's replies may lie in several examples."""

    def __init__(self, split: Split, renderer: Renderer, stops: Collection[int], with_rows: bool = False) -> None:
        """`with_rows` gives each answer its `row`."""
        self._examples, self.split_name, self._renderer, self.stops = split.examples, split.name, renderer, stops
        self._rows = {}
        if with_rows:
            places = set(map(split.examples.place, range(len(split.examples))))
            self._rows = {place: record for place, record in split.read_records() if place in places}
        self.tiles, self._call_mark = split.examples.tiles, call_mark(renderer)

    def last_replies(self, numbers: Iterable[int]) -> Iterator[Question]:
        """From the examples with these numbers: the question of each record's last reply, where it has one."""
        records = self._examples.by_record(numbers)
        return filter(None, (self._question(*self._replies(record)[-1]) for record in records))

    def finds_calls(self) -> bool:
        records = self._examples.by_record(np.flatnonzero(self._examples.index["has_tools"]).tolist())
        questions = (self._question(*reply) for record in records for reply in self._replies(record))
        return any(question and question.expected.calls for question in questions)

    def questions(self, numbers: Sequence[int], *, for_text: bool, for_calls: bool) -> list[Question]:
        """From the examples with these numbers: each record's last reply, and every reply of a record with tools."""
        found, records, unscored = [], list(self._examples.by_record(numbers)), []
        for record in records:
            replies = self._replies(record)
            turns = [self._question(*reply) for reply in (replies if for_calls else replies[-1:])]
            # A record may also describe its tools in words, and spell its calls out.
            has_tools = self._examples.index["has_tools"][record[0]] or any(x and x.expected.calls for x in turns)
            with_calls = bool(for_calls and has_tools)
            if (for_text and not turns[-1]) or (with_calls and not all(turns)):
                unscored.append(record[0])
            for turn in filter(None, turns):
                with_text = for_text and turn is turns[-1]
                if with_text or with_calls:
                    found.append(turn._replace(counts_for_text=with_text, counts_for_calls=with_calls))
        if unscored:
            problem = f"{len(unscored):,} of {len(records):,} eval examples have no prompt and whole reply"
            first = f"First: {self._examples.where(unscored[0])}"
            if for_text and not found:
                raise UserError(f"eval_metrics: {problem}. Use chats that fit in max_target_length. {first}")
            log.warning("eval_metrics: %s, and are not scored. %s", problem, first)
        return found

    def answer(self, question: Question, tokens: Sequence[int], stopped: bool = True) -> Answer:
        text, reference = self._renderer.decode(list(tokens)), self._renderer.decode(question.reference)
        parsed = self._parse(tokens, question.prompt), question.expected
        row = self._rows.get(self._examples.place(question.example), {})
        return Answer(text, reference, stopped, parsed, question.counts_for_text, question.counts_for_calls, row)

    def has_left_reference(self, question: Question, tokens: Sequence[int]) -> bool:
        """Whether an answer that begins so cannot be an exact match, however it goes on."""
        begun = self._renderer.parse(tokens, prompt=question.prompt, finished=False)["content"].strip()
        return not str(question.expected).startswith(begun)

    def _replies(self, record: list[int]) -> list[tuple[int, np.ndarray, int, int]]:
        """For each learned reply: its example's number and tokens, and where in them it starts and ends."""
        found = []
        for number in record:
            ids, mask = self._examples.sequences(number)[0]
            edges = np.flatnonzero(np.diff(mask, append=False)) + 1
            found += [(number, ids, start, end) for start, end in edges.reshape(-1, 2).tolist()]
        return found

    def _question(self, example: int, ids: np.ndarray, start: int, end: int) -> Question | None:
        """None for a reply that was cut, and for plain text or a whole conversation, which are learned from token 1."""
        reply = list(itertools.takewhile(lambda token: token not in self.stops, ids[start:end].tolist()))
        if start <= 1 or len(reply) == end - start:
            return None
        prompt = ids[:start].tolist()
        return Question(prompt, reply, self._parse(reply, prompt), example)

    def _parse(self, tokens: Sequence[int], prompt: list[int]) -> Reply:
        return Reply.of_message(self._renderer.parse(tokens, prompt=prompt), self._call_mark)
