"""What the engine is asked, what it answers, and a request's state in between."""

from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from sft.inference.sampling import Alternatives, Sampling


class Request(NamedTuple):
    number: int
    """Names the request while it is live."""
    tokens: Sequence[int]
    sampling: Sampling
    stream: int | None = None
    """With the seed, it picks the request's stream of random numbers. By default it is `number`."""
    tools: list[Any] | None = None
    """Those that the prompt offers, by which the reply is parsed."""


class Completion(NamedTuple):
    """A reply so far."""

    number: int
    tokens: list[int]
    """Without the stop token."""
    logprobs: list[float]
    """Of each token, at temperature 1."""
    finish_reason: Literal["stop", "length"] | None
    """None while the reply goes on."""
    alternatives: Sequence[Alternatives] = ()
    """For each token, if `Sampling.logprobs` asks for them."""
    reused_tokens: int = 0
    """How many of the prompt's tokens were in the KV cache already."""
    stop_token: int | None = None
    """The one that ended the reply."""


class TokenSequence:
    """A request's prompt and its reply so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", request.tokens)  # NumPy reads an array without a copy.
        self.logprobs: list[float] = []
        self.alternatives: list[Alternatives] = []
        self.cached = 0
        """How many of the tokens are in the KV cache."""
        self.reused = 0
        """How many were there when the sequence got its slot."""

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def greatest_length(self) -> int:
        return len(self.request.tokens) + self.request.sampling.max_new_tokens

    def common_length(self, other: "TokenSequence") -> int:
        """How many first tokens `other` has too. The last token is left out, since its logits are needed."""
        length = min(len(self.tokens) - 1, len(other.tokens))
        differs = np.asarray(self.tokens)[:length] != np.asarray(other.tokens)[:length]
        return int(differs.argmax()) if differs.any() else length

    def completion(self, finish_reason: Literal["stop", "length"] | None) -> Completion:
        number, prompt_length = self.request.number, len(self.request.tokens)
        reply, reused = self.tokens[prompt_length:].tolist(), min(self.reused, prompt_length)
        return Completion(number, reply, [*self.logprobs], finish_reason, [*self.alternatives], reused)
