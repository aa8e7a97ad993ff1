"""The reference as a draft of the greedy answer. An eval's loss pass shows how far the answer follows it."""

import jax
import numpy as np

from sft.data.batching.batches import Batch
from sft.inference.questions import Question

# A token whose logit leads by this much is the greedy one. The margin is for rounding, which differs in decoding.
CERTAIN = 0.2


class Drafts:
    """Collects, during one eval pass, how far each target's logit is above all others."""

    def __init__(self, switch_length: int) -> None:
        """In an example beyond `switch_length`, the loss rotates tokens in another way than decoding does."""
        self._switch_length = switch_length
        self._places: dict[int, tuple[jax.Array, np.ndarray]] = {}

    def add(self, batch: Batch, leads: jax.Array) -> None:
        """Does not wait for the device."""
        for example, places in zip(batch.examples.tolist(), batch.target_places, strict=True):
            self._places[example] = leads, places

    def clear(self) -> None:
        self._places.clear()

    def followed(self, question: Question) -> int:
        """How many tokens of the reference, and then its stop token, greedy decoding is certain to write."""
        if question.example not in self._places:
            return 0
        leads, places = self._places[question.example]
        if len(places) >= self._switch_length:
            return 0
        of_reply = places[len(question.prompt) - 1 :][: len(question.reference) + 1]
        return int(np.logical_and.accumulate(np.asarray(leads).ravel()[of_reply] > CERTAIN).sum())
