"""The reference as a draft of the greedy answer. An eval's loss pass shows how far the answer follows it."""

import jax
import numpy as np

from sft.data.batching.batches import Batch
from sft.inference.questions import Question

# A token whose logit leads by this much is the greedy one. The margin is for rounding, which differs in decoding.
CERTAIN = 0.2
# The share of that margin which float32 needs: its logits differ by about 1e-4.
FLOAT32_SHARE = 0.1


class Drafts:
    """Collects, during one eval pass, the greedy token in each target's place, and how far its logit leads."""

    def __init__(self, switch_length: int, dtype: str) -> None:
        """In an example beyond `switch_length`, the loss rotates tokens in another way than decoding does."""
        self._switch_length, self._margin = switch_length, CERTAIN * (FLOAT32_SHARE if dtype == "float32" else 1)
        self._places: dict[int, tuple[jax.Array, jax.Array, np.ndarray]] = {}

    def add(self, batch: Batch, greedy: jax.Array, leads: jax.Array) -> None:
        """Does not wait for the device."""
        for example, places in zip(batch.examples.tolist(), batch.target_places, strict=True):
            self._places[example] = greedy, leads, places

    def clear(self) -> None:
        self._places.clear()

    def known(self, question: Question) -> list[int]:
        """The tokens that greedy decoding is certain to write first: some of the reference, and perhaps one more."""
        if question.example not in self._places:
            return []
        greedy, leads, places = self._places[question.example]
        if len(places) >= self._switch_length:
            return []
        of_reply = places[len(question.prompt) - 1 :][: len(question.reference) + 1]
        tokens = np.asarray(greedy).ravel()[of_reply]
        is_known = np.asarray(leads).ravel()[of_reply] > self._margin
        is_known[1:] &= tokens[:-1] == question.reference
        return tokens[np.logical_and.accumulate(is_known)].tolist()
