"""Rejection sampling: several replies to each row are drawn and scored, and those to keep become training data.

The replies are drawn by predict's machinery, and scored only once all are in its journal. So a reward that fails, or
another `keep`, costs no sampling.
"""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sft.data.dialects.records import ID_COLUMNS
from sft.data.dialects.turns import read_conversation
from sft.data.files.reading import column_name
from sft.data.files.writing import Record, Writer
from sft.data.problems import Problem
from sft.data.prompts import Row, Rows
from sft.errors import RunFailed, UserError
from sft.inference.engine import Completion, Request
from sft.inference.journal import Answer, Journal
from sft.inference.model import LoadedModel, PromptTooLong
from sft.inference.predict import Prompts, Task, answer_file
from sft.inference.predictions import Output, write_whole
from sft.inference.samples import SampleReader, reply_ids
from sft.metrics.rewards import Rewards, mean_reward
from sft.progress import progress
from sft.rendering.conversation import IS_TEMPLATED, BadRow, Conversation, Message
from sft.setup.tokens import stop_ids

log = logging.getLogger(__name__)

KEEP = ("all", "best", "pairs")
ROWS_PER_CALL = 32
NOTES = {
    "unusable": "replies are left out, since they are empty or the chat template cannot write them",
    "no_good": "prompts are left out, since no reply to them has more than the lowest reward",
    "tied": "prompts make no pair, since their replies are alike or have equal rewards",
    "cut": "replies that were cut off are written, and would be learned as whole ones. Raise max_new_tokens",
}

Group = tuple[Problem, list[list[int]]]
"""A row, and the tokens of its replies."""


class _Reply(NamedTuple):
    message: Message
    ids: list[int]
    reward: float | None

    def differs_from(self, other: "_Reply") -> bool:
        return self.reward != other.reward and self.message != other.message


def sample(model: LoadedModel, task: Task, output: str, rewards: Rewards, keep: str | None) -> int:
    """Returns the number of records that were written."""
    keep = keep or ("best" if rewards.names else "all")
    if keep not in KEEP:
        raise UserError(f"keep={keep}: expected {' or '.join(KEEP)}.")
    if keep != "all" and not rewards.names:
        raise UserError(f"keep={keep} needs a reward to rank the replies by, such as reward=final_number.")
    if keep == "pairs" and task.sampling["n"] == 1:
        raise UserError("keep=pairs needs n=2 or more.")

    def open_job(writer: Writer) -> tuple[Prompts, Output]:
        problems = _Problems(model, task, rewards.needs_reference)
        reader = SampleReader(problems.renderer, stop_ids(model.spec, problems.renderer))
        return problems, _TrainingFile(problems, reader, rewards, keep, writer)

    return answer_file(model, task, output, open_job)


class _Problems(Prompts):
    def __init__(self, model: LoadedModel, task: Task, needs_reference: bool) -> None:
        super().__init__(model, task, "input_file")
        self._needs_reference = needs_reference

    def requests(self, number: int, row: Row) -> list[Request] | BadRow | PromptTooLong:
        found = super().requests(number, row)
        if isinstance(found, list) and found[0].tiles:
            raise UserError(f"{row.where} has an image, which sft sample cannot write back. Use sft predict with n=.")
        try:
            if isinstance(found, list) and self._needs_reference:
                self.problem(row, found[0])
        except BadRow as error:
            return error
        return found

    def problem(self, row: Row, request: Request) -> Problem:
        prompt = replace(row.prompt(), tools=request.tools)
        return Problem.of(row, prompt, request.tokens, self.renderer, self._needs_reference)


class _TrainingFile(Output):
    journal_tag = " tokens"

    def __init__(self, problems: _Problems, reader: SampleReader, rewards: Rewards, keep: str, writer: Writer) -> None:
        self._problems, self._reader, self._rewards, self._keep, self._writer = problems, reader, rewards, keep, writer
        self._notes: Counter[str] = Counter()

    def check_columns(self, rows: Rows) -> None:
        self._rewards.check_columns(rows.columns)

    def as_answer(self, request: Request, completion: Completion) -> Answer:
        return Answer(completion.number, json.dumps(reply_ids(completion)), completion.finish_reason)

    def write(self, rows: Rows, journal: Journal, path: Path) -> int:
        kept = f"The replies are kept in {journal.path}, so the command scores them again without sampling."
        try:
            rewards = self._score(rows, journal)
        except RunFailed as error:
            raise RunFailed(f"{error} {kept}") from error
        count = 0
        for record in self._records(rows, journal, rewards):
            try:
                self._writer.expect(record, {})
            except BadRow as error:
                raise UserError(f"output={path}: a reply to {record['source']}: {error} {kept}") from error
            count += 1
        for kind, times in self._notes.items():
            log.warning("%s %s.", f"{times:,}", NOTES[kind])
        if not count:
            raise RunFailed(f"keep={self._keep} leaves nothing to write. Check the reward, or try keep=all. {kept}")
        write_whole(self._writer, self._records(rows, journal, rewards), [], path, journal)
        return count

    def _groups(self, rows: Rows, journal: Journal) -> Iterator[Group]:
        answers, n = journal.in_order(), self._problems.sampling.n
        for number, row in enumerate(rows):
            replies = list(itertools.islice(answers, n))
            if isinstance(found := self._problems.requests(number, row), list):
                yield self._problems.problem(row, found[0]), [json.loads(reply.text) for reply in replies]

    def _score(self, rows: Rows, journal: Journal) -> list[float | None]:
        """The rewards of all replies, in order. Empty without a reward."""
        if not self._rewards.names:
            return []
        rewards, groups = [], self._groups(rows, journal)
        with progress("Scoring", self._problems.audit.rows) as bar:
            while block := list(itertools.islice(groups, ROWS_PER_CALL)):
                samples = [self._reader.sample(problem, ids) for problem, replies in block for ids in replies]
                rewards += self._rewards.score(samples, rows.columns).rewards
                bar.update(len(block))
        log.info("The mean reward of %s replies is %.4g.", f"{len(rewards):,}", mean_reward(rewards))
        return rewards

    def _records(self, rows: Rows, journal: Journal, rewards: Sequence[float | None]) -> Iterator[Record]:
        self._notes.clear()
        known, rest = {x for x in rewards if x is not None}, iter(rewards)
        # The lowest reward of the whole file marks a wrong reply. If all are equal, only 0 does.
        lowest = min(known) if len(known) > 1 else 0
        for problem, replies in self._groups(rows, journal):
            scored = [(ids, next(rest, None)) for ids in replies]
            usable = [
                _Reply(message, ids, reward) for ids, reward in scored if (message := self._message(problem, ids))
            ]
            # Best first. Of equal rewards, a reply that was not cut off is the better.
            ranked = [x for x in usable if x.reward is not None]
            ranked.sort(key=lambda x: (x.reward, self._reader.has_stopped(x.ids)), reverse=True)
            if self._keep == "all":
                yield from (self._chat(problem, *reply) for reply in usable)
            elif self._keep == "best" and ranked and ranked[0].reward != lowest:
                yield self._chat(problem, *ranked[0])
            elif self._keep == "pairs" and ranked and ranked[0].differs_from(ranked[-1]):
                (chosen, ids, best), (rejected, _, worst) = ranked[0], ranked[-1]
                pair = {"prompt": self._prompt(problem), "chosen": [chosen], "rejected": [rejected]}
                yield self._record(problem, ids, pair, {"chosen_reward": best, "rejected_reward": worst})
            else:
                self._notes["no_good" if self._keep == "best" else "tied"] += 1

    def _message(self, problem: Problem, ids: list[int]) -> Message | None:
        """None for a reply that training would refuse."""
        message, prompt = self._reader.parse(problem, self._reader.text(ids)), problem.conversation
        try:
            conversation = read_conversation([message])
            self._problems.renderer.render(
                Conversation([*prompt.messages, *conversation.messages], prompt.tools), only_last=True
            )
        except BadRow:
            self._notes["unusable"] += 1
            return None
        return message

    def _prompt(self, problem: Problem) -> str | list[Message]:
        """As the model saw it: with the system prompt, and with earlier replies marked as not to learn."""
        turns = problem.conversation.messages
        if turns[0].get(IS_TEMPLATED):
            return turns[0]["content"]
        turns = self._problems.renderer.with_system(turns)
        return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]

    def _chat(self, problem: Problem, message: Message, ids: list[int], reward: float | None) -> Record:
        prompt, score = self._prompt(problem), {"reward": reward} if self._rewards.names else {}
        if isinstance(prompt, str):
            return self._record(problem, ids, {"prompt": prompt, "completion": [message]}, score)
        return self._record(problem, ids, {"messages": [*prompt, message]}, score)

    def _record(self, problem: Problem, ids: list[int], turns: Record, rewards: Record) -> Record:
        """Of the row's own columns only its ids stay, as training would read some of the others."""
        record: dict[str, Any] = {key: x for key, x in problem.cells.items() if ID_COLUMNS.fullmatch(column_name(key))}
        record |= turns
        if problem.conversation.tools:
            record["tools"] = problem.conversation.tools
        has_stopped = self._reader.has_stopped(ids)
        if not has_stopped:
            self._notes["cut"] += 1
        return {**record, **rewards, "finish_reason": "stop" if has_stopped else "length", "source": problem.where}
