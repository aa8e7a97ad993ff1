"""Counting everything that happened to the records on their way to tokens."""

from collections import Counter
from dataclasses import dataclass, field, replace

from sft.errors import printable

MOST_KEYS_SHOWN = 200
NOTES = {
    "bad": "skipped as bad (skip_bad_rows=true)",
    "unsupervised": "dropped: no supervised token",
    "cut_to_nothing": "dropped: max_target_length ends before the first supervised token",
    "cut": "cut at max_target_length or the model's context, and lost their ending",
    "split": "were too long for one example, and are split at turns. Their later replies see fewer earlier turns",
    "equal_replies": "dropped: the chosen and the rejected reply are equal",
    "pair_too_long": "dropped: the prompt and both replies do not fit in max_target_length",
    "no_system_prompt": "are plain text, tokens or in the chat template already, and so do not get system_prompt",
    "system_folded": "had the system turn folded into the first user turn, since the chat template has none",
    "branched": "have replies that the chat template changes once a turn follows, as by leaving out their reasoning. "
    "Each is learned as serving asks for it, in an example that branches off its conversation",
    "earlier_reasoning": "had reasoning in earlier turns, which the chat template leaves out",
    "unwanted": "left out: their label or weight is false or 0",
    "two_replies": "have a list of two texts as their reply, which is learned as JSON. If the first is the better "
    "of two answers, add use_dpo=true",
    "more_ranked": "rank more than two replies. The first is chosen and the second rejected, and the others not used",
    "null_arguments": "have tool calls with null arguments, which are learned as null. Arrow adds those when "
    "`datasets` or pandas merges the schemas of several tools. If they are not meant, remove them",
    "not_restored": "of those checked do not decode back to their text, so the tokenizer loses some of it",
    "special_text": "hold the text of a special token, which is encoded as that token",
}
# These say how records were read, and are no cause for a warning.
REMARKS = {
    "text_and_label": "are read as a prompt (text) and its label. With train_data_columns=text they are plain text",
    "transcript": "are transcripts, or are in another chat template's markup, and are read as turns",
    "templated": "have a prompt that is in the model's chat template already, which is used as it is written",
    "weighted": "have a weight other than 0 or 1, on the row or on a reply",
}


@dataclass
class Audit:
    rows: int = 0
    """Records read. Messages call them rows, as a user's spreadsheet does."""
    longest: int = 0
    """Tokens in the longest example, before cutting."""
    supervised_tokens_cut: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)
    """Where each kind of note first arose."""
    unused: dict[str, dict[str, int]] = field(default_factory=dict)
    """For columns, turns and so on: each key that was not used, and in how many records."""

    def note(self, kind: str, where: str) -> None:
        """Counts a record of a kind in `NOTES` or `REMARKS`. For any other, `where` is a whole message about a file."""
        self.counts[kind] = self.counts.get(kind, 0) + 1
        self.first.setdefault(kind, where)

    def note_unused(self, what: str, key: str) -> None:
        counts = self.unused.setdefault(what, {})
        counts[key] = counts.get(key, 0) + 1

    def plus(self, later: "Audit") -> "Audit":
        """The audit of both stretches of a stream. A message about a file counts once, however often it is opened."""
        counts = dict(self.counts)
        for kind, count in later.counts.items():
            before = counts.get(kind, 0)
            counts[kind] = before + count if kind in NOTES | REMARKS else max(before, count)
        unused = {
            what: dict(Counter(self.unused.get(what)) + Counter(later.unused.get(what)))
            for what in self.unused | later.unused
        }
        cut = self.supervised_tokens_cut + later.supervised_tokens_cut
        longest = max(self.longest, later.longest)
        return Audit(self.rows + later.rows, longest, cut, counts, later.first | self.first, unused)

    def without_kinds_of(self, other: "Audit") -> "Audit":
        return replace(
            self,
            supervised_tokens_cut=0 if other.supervised_tokens_cut else self.supervised_tokens_cut,
            counts={kind: count for kind, count in self.counts.items() if kind not in other.counts},
            unused={what: keys for what, keys in self.unused.items() if what not in other.unused},
        )

    def remarks(self) -> list[str]:
        return list(map(printable, self._counted(REMARKS)))

    def _counted(self, texts: dict[str, str]) -> list[str]:
        return [
            f"{self.counts[kind]:,} of {self.rows:,} rows {text}. First: {self.first[kind]}"
            for kind, text in texts.items()
            if kind in self.counts
        ]

    def warnings(self) -> list[str]:
        lines = self._counted(NOTES)
        for kind, count in self.counts.items():
            if kind not in NOTES | REMARKS:
                more = f" ({count - 1:,} more like it.)" if count > 1 else ""
                lines.append(self.first[kind] + more)
        if self.supervised_tokens_cut:
            lines.append(
                f"The length limit costs {self.supervised_tokens_cut:,} supervised tokens. "
                f"max_target_length={self.longest} keeps them all, if the model's context is as long."
            )
        for what, counts in sorted(self.unused.items()):
            named = [f"{key} ({count:,} rows)" for key, count in sorted(counts.items())[:MOST_KEYS_SHOWN]]
            more = f" and {len(counts) - len(named):,} more" if len(counts) > len(named) else ""
            subject = "Columns" if what == "column" else f"Keys of a {what}"
            lines.append(f"{subject} not used: {', '.join(named)}{more}.")
        return list(map(printable, lines))
