"""What the engine is asked, what it answers, and a request's state in between."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from sft.data.batching.images import grid_and_offsets
from sft.inference.sampling import Alternatives, Sampling
from sft.rendering.images import NO_TILES, Tiles, tiles_in


class Request(NamedTuple):
    number: int
    """Names the request while it is live."""
    tokens: Sequence[int]
    sampling: Sampling
    stream: int | None = None
    """With the seed, it picks the request's stream of random numbers. By default it is `number`."""
    tools: list[Any] | None = None
    """Those that the prompt offers, by which the reply is parsed."""
    tiles: Tiles = NO_TILES
    """Those of the prompt's images, by their ids in `tokens`."""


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
        self.tiles = list(tiles_in(request.tokens, request.tiles))
        """Each after the index of its first token."""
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
        common = int(differs.argmax()) if differs.any() else length
        # Two requests number their tiles apart, so equal ids may stand for different ones.
        return min(
            [common, *(ours[0] for ours, theirs in zip(self.tiles, other.tiles, strict=False) if ours != theirs)]
        )

    def chunk_end(self, width: int, keeps_tiles_whole: bool) -> int:
        """Where the next tokens to cache end, if they may be `width`."""
        end = min(self.cached + width, len(self.tokens))
        cut = (start for start, tile in self.tiles if start < end < start + tile.tokens)
        return next(cut, end) if keeps_tiles_whole else end

    def image_arrays(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """`grid` and `rope_offsets` for some tokens. Those of the reply go on as the prompt ends, in text."""
        places = np.minimum(np.arange(start, end), len(self.request.tokens) - 1)
        return self._prompt_arrays[0][places], self._prompt_arrays[1][places]

    @functools.cached_property
    def _prompt_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return grid_and_offsets(self.request.tokens, self.request.tiles)

    def completion(self, finish_reason: Literal["stop", "length"] | None) -> Completion:
        number, prompt_length = self.request.number, len(self.request.tokens)
        reply, reused = self.tokens[prompt_length:].tolist(), min(self.reused, prompt_length)
        return Completion(number, reply, [*self.logprobs], finish_reason, [*self.alternatives], reused)
