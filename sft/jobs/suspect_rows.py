"""The report's suspect rows and conflicting replies, as text, with the tuned model's answers."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from sft.data.batching.split import Split
from sft.inference.questions import QuestionReader
from sft.inference.scoring import LABEL_SLACK, SLACK, Scorer
from sft.metrics.example_losses import read_visits
from sft.models.decoder import Decoder
from sft.rendering.images import shown_images
from sft.rendering.renderer import Renderer
from sft.rendering.template import MARK
from sft.reporting import suspects
from sft.reporting.page import MOST_CONFUSIONS
from sft.setup.run_spec import RunSpec
from sft.setup.tokens import stop_ids
from sft.sharding.hosts import on_leader
from sft.storage.run_folder import RunFolder

# This share of the rows is named, within these bounds, as far as their losses are above the usual.
SHARE, FEWEST, MOST = 0.1, 5, 100
# The first rows are answered, until their references add up to this many tokens.
ANSWERED_TOKENS = 1024
MOST_CONFLICTS, MOST_REPLIES, MOST_PLACES, LONGEST_TEXT, MOST_LOSSES = 20, 4, 5, 600, 8


class SuspectRows:
    def __init__(self, spec: RunSpec, split: Split, renderer: Renderer, folder: RunFolder) -> None:
        self._spec, self._split, self._renderer, self._stops = spec, split, renderer, stop_ids(spec, renderer)
        self._opening, _, self._closing = renderer.prompt([{"role": "user", "content": MARK}]).partition(MARK)
        self.content: dict[str, Any] = on_leader(lambda: self._find(folder))
        """The `suspects` of `answers.json`. Empty if the run kept no losses."""

    def answer(self, tuned: Decoder, should_stop: Callable[[], bool]) -> None:
        """Adds the answers to the first rows, and for labels the commonest confusions among them."""
        rows = {row["example"]: row for row in self.content.get("rows", ())}
        reader, limit = (
            QuestionReader(self._split, self._renderer, self._stops),
            self._spec.config.report_max_new_tokens,
        )
        questions, tokens, has_labels = [], 0, self.content.get("has_labels")
        for question in reader.last_replies(rows):
            if tokens < ANSWERED_TOKENS:
                questions.append(question)
                tokens += min(len(question.reference), limit) + 1
        if not questions or should_stop():
            return
        limit = min(limit, max(len(x.reference) for x in questions) + (LABEL_SLACK if has_labels else SLACK))
        scorer = Scorer(self._spec, reader, {"": [x._replace(max_new_tokens=limit) for x in questions]}, {})
        confusions = Counter()
        for number, answer in sorted(scorer.finished_answers(tuned, should_stop).items()):
            agrees = answer.prediction == answer.expected
            text = _start(answer.text + ("" if answer.stopped else "…"))
            rows[questions[number].example] |= {"answer": text, "agrees": agrees}
            if has_labels and not agrees:
                confusions[answer.expected, answer.prediction] += 1
        self.content["confusions"] = confusions.most_common(MOST_CONFUSIONS)

    def _find(self, folder: RunFolder) -> dict[str, Any]:
        examples, visits = self._split.examples, read_visits(folder.example_losses_file)
        if not len(visits):
            return {}
        scores, rows = suspects.suspicion(visits, examples), []
        ranked = suspects.most_suspect(scores, examples)
        named = ranked[: int(np.clip(SHARE * len(ranked), FEWEST, MOST))]
        named = named[scores[named] > 1]
        visits = visits[np.isin(visits["example"], named)]
        for number in named.tolist():
            (source, line), losses = examples.place(number), visits["loss"][visits["example"] == number]
            row = {"file": examples.sources[source], "line": line, "example": number, "score": float(scores[number])}
            rows.append(row | {"losses": losses[:MOST_LOSSES].tolist()} | self._texts(number))
        conflicts = suspects.conflicts(examples)
        return {
            "ranked": len(ranked),
            "rows": rows,
            "has_labels": suspects.has_labels(examples),
            "conflicting_prompts": len(conflicts),
            "conflicts": list(map(self._conflict, conflicts[:MOST_CONFLICTS])),
        }

    def _conflict(self, replies: list[list[int]]) -> dict[str, Any]:
        shown = [
            {
                "text": self._texts(numbers[0])["reference"],
                "rows": len(numbers),
                "where": list(map(self._split.examples.where, numbers[:MOST_PLACES])),
            }
            for numbers in replies[:MOST_REPLIES]
        ]
        return {
            "prompt": self._texts(replies[0][0])["prompt"],
            "replies": shown,
            "other_replies": len(replies) - len(shown),
        }

    def _texts(self, number: int) -> dict[str, Any]:
        """The end of an example's prompt, without the markup that all prompts have, and the start of its last reply."""
        sides = [suspects.last_reply(*side) for side in self._split.examples.sequences(number)]
        prompt = self._renderer.decode(sides[0][0].tolist()) if len(sides[0][0]) > 1 else ""
        prompt = prompt.removeprefix(self._opening).removesuffix(self._closing)
        texts: dict[str, Any] = {"prompt": prompt if len(prompt) <= LONGEST_TEXT else "…" + prompt[-LONGEST_TEXT:]}
        for name, (_, reply) in zip(("reference", "rejected"), sides, strict=False):
            tokens = list(itertools.dropwhile(self._stops.__contains__, reversed(reply.tolist())))[::-1]
            texts[name] = _start(self._renderer.decode(tokens))
        if images := shown_images(sides[0][0], self._split.examples.tiles):
            texts["thumbnails"] = [image.thumbnail() for image in images]
        return texts


def _start(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"
