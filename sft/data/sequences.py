"""From a rendered conversation to sequences of weighted tokens: split at turns if it is too long, and in branches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sft.data.examples import WeightedTokens
from sft.data.lengths.fitting import needed_length
from sft.data.lengths.turns import split_at_turns
from sft.rendering.branches import Branch, branches_of
from sft.rendering.conversation import Conversation
from sft.rendering.images import Tile, images_in, with_tile_ids
from sft.rendering.renderer import Rendered, Renderer
from sft.rendering.reply_spans import Span


class ConversationEncoder:
    def __init__(self, renderer: Renderer, limit: int, learns_all: bool, may_branch: bool) -> None:
        """`limit` is the most tokens in a sequence. With `learns_all`, the turns between replies are supervised too."""
        self._renderer, self._tokenizer, self._limit = renderer, renderer.tokenizer, limit
        self._learns_all, self._may_branch = learns_all, may_branch
        self.tiles: dict[int, Tile] = {}
        """Those of all images so far, by their ids."""

    def encode(self, texts: list[str]) -> list[Any]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False).encodings

    def sequences(
        self, conversation: Conversation, rendered: Rendered, encoding: Any, notes: set[str]
    ) -> list[WeightedTokens]:
        """Sequences in which each reply is learned once. `notes` gains the keys of `audit.NOTES` that apply."""
        if self._learns_all:
            positive = {index: weight for index, weight in conversation.weights.items() if weight}
            conversation = replace(conversation, weights=positive)
        pieces = [(Branch(conversation, rendered), encoding)]
        if needed_length(whole := self.weighted(conversation, rendered, encoding)) > self._limit:
            parts = split_at_turns(conversation, self._size, self._limit, keeps_end=self._learns_all)
            pieces = list(map(self._encoded, parts)) or pieces
        elif rendered.is_as_served:
            notes.update(rendered.notes)
            return [whole]
        first = pieces[0][0].conversation.messages
        if len(pieces) > 1 or first != conversation.messages[: len(first)]:
            notes.add("split")
        return [sequence for piece in pieces for sequence in self._branched(*piece, notes)]

    def weighted(self, conversation: Conversation, rendered: Rendered, encoding: Any) -> WeightedTokens:
        """The tokens of one text, each with the weight of its reply."""
        ids, offsets = encoding.ids, np.array(encoding.offsets).reshape(-1, 2)
        if rendered.prompt_end and rendered.prompt_end not in offsets[:, 1]:
            ids, offsets = self._split_at(rendered.prompt_end, rendered.text, ids, offsets)
        replies = sorted((span, conversation.weight_of(index)) for index, span in rendered.replies.items())
        weights = _weights_at(offsets, [(span, weight) for span, weight in replies if weight])
        if self._learns_all:  # All that follows the replies which an earlier piece has learned.
            start = max((end for (_, end), weight in replies if not weight), default=0)
            weights = np.where(weights > 0, weights, _weights_at(offsets, [((start, len(rendered.text)), 1)]))
        if (images := images_in(conversation.messages)) and (processor := self._renderer.processor()):
            return WeightedTokens(*with_tile_ids(np.array(ids, np.int32), weights, images, processor, self.tiles))
        return WeightedTokens(np.array(ids, np.int32), weights)

    def _branched(self, piece: Branch, encoding: Any, notes: set[str]) -> list[WeightedTokens]:
        branches = branches_of(self._renderer, piece.conversation, piece.rendered) if self._may_branch else [piece]
        if len(branches) > 1:
            notes.add("branched")
        found: list[WeightedTokens] = []
        for branch in branches:
            notes.update(branch.rendered.notes)
            is_whole = branch.rendered.text == piece.rendered.text
            own = encoding if is_whole else self.encode([branch.rendered.text])[0]
            sequence = self.weighted(branch.conversation, branch.rendered, own)
            if needed_length(sequence) > self._limit and branch.conversation.messages != piece.conversation.messages:
                # With its reasoning, a branch may be longer than the conversation that it leaves.
                shorter, own = self._encoded(branch.conversation)
                found += self.sequences(shorter.conversation, shorter.rendered, own, notes)
            else:
                found.append(replace(sequence, is_branch=bool(found)))
        return found

    def _encoded(self, conversation: Conversation) -> tuple[Branch, Any]:
        rendered = self._renderer.render(conversation, may_branch=self._may_branch)
        return Branch(conversation, rendered), self.encode([rendered.text])[0]

    def _size(self, conversation: Conversation) -> int:
        branch, encoding = self._encoded(conversation)
        return needed_length(self.weighted(conversation, branch.rendered, encoding))

    def _split_at(self, at: int, text: str, ids: list[int], offsets: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Encodes the prompt and the reply apart, as generation does, where one token would hold the end of both."""
        # Behind a special token, most tokenizers add no space to the reply as they do at the start of a text.
        anchor = self._tokenizer.eos_token or ""
        prompt, reply = self.encode([text[:at], anchor + text[at:]])
        anchor_tokens = 1 if anchor else 0
        apart = prompt.ids + reply.ids[anchor_tokens:]
        if self._renderer.decode(apart) != self._renderer.decode(ids):
            return ids, offsets
        return apart, np.concatenate([prompt.offsets, np.array(reply.offsets[anchor_tokens:]) + at - len(anchor)])


def _weights_at(offsets: np.ndarray, spans: Sequence[tuple[Span, float]]) -> np.ndarray:
    """Each token's weight, from spans of characters in order.

    A token counts if it overlaps a span: the model has to produce it to produce the reply.
    """
    beyond = offsets.max(initial=0) + 1
    starts, ends = np.array([*(span for span, _ in spans), (beyond, beyond)]).T
    weights = np.array([*(weight for _, weight in spans), 0], np.float32)
    following = np.searchsorted(np.maximum.accumulate(ends), offsets[:, 0], side="right")
    return np.where(offsets[:, 1] > starts[following], weights[following], np.float32(0))
