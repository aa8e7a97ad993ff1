"""The ways a command ends other than success."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path


class UserError(ValueError):
    """A mistake the user can mend. The message names the key or `file:line`, and the way out."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RunFailed(RuntimeError):
    """Training could not go on. The finished steps were logged and saved first."""


class Diverged(RunFailed):
    """The loss or the weights of the run in `location` are not finite. All hosts raise this at the same step."""

    def __init__(self, message: str, location: Path) -> None:
        super().__init__(message)
        self.location = location


class Interrupted(KeyboardInterrupt):
    """A signal stopped training. The finished steps were logged and saved first."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest choice, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Shows control characters as escapes, so that users' text cannot drive a terminal. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)
