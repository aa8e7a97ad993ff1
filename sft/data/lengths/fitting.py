"""What becomes of a tokenized sequence or pair that may be too long: it is kept, cut and counted, or refused."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sft.data import examples
from sft.data.audit import Audit
from sft.data.batching import trie
from sft.data.examples import WeightedTokens
from sft.data.lengths.limits import Limits
from sft.rendering.conversation import BadRow
from sft.rendering.images import FIRST_TILE_ID


class Kept(NamedTuple):
    """One example. The fields from `uncut_length` on are those of `examples.INDEX`."""

    ids: np.ndarray
    weights: np.ndarray
    uncut_length: int
    second: int = 0
    shared: int = 0
    is_branch: bool = False
    branch_tokens: int = 0


def needed_length(tokens: WeightedTokens) -> int:
    """Tokens up to the last supervised one."""
    mask = tokens.mask
    return len(mask) - int(mask[::-1].argmax()) if mask.any() else 0


def fit_sequences(pieces: Sequence[WeightedTokens], limits: Limits, audit: Audit, where: str) -> list[Kept]:
    """A record's sequences up to the limit, without those that then have no supervised token."""
    limit, longest = limits.sequence, max(map(needed_length, pieces))
    if longest > limit and not limits.cuts:
        raise BadRow(limits.why_too_long("a reply with its prompt", longest, limit))
    kept, lost = [], 0
    for piece in pieces:
        piece.weights[:1] = 0  # Nothing comes before the first token to predict it.
        audit.longest = max(audit.longest, len(piece.ids))
        lost += int(piece.mask[limit:].sum())
        if piece.mask[:limit].any():
            end = limit
            if len(piece.ids) > limit and piece.ids.max() >= FIRST_TILE_ID:
                # No token of an image is supervised, so this leaves each one whole or out.
                end = needed_length(WeightedTokens(piece.ids[:limit], piece.weights[:limit]))
            kept.append(Kept(piece.ids[:end], piece.weights[:end], len(piece.ids), is_branch=piece.is_branch))
    audit.supervised_tokens_cut += lost
    if not kept:
        audit.note("cut_to_nothing" if lost else "unsupervised", where)
    elif lost:
        audit.note("cut", where)
    return kept


def join_branches(kept: Sequence[Kept], room: int) -> list[Kept]:
    """Counts the tokens that branches add to a trie. One that would take it past `room` tokens starts another."""
    joined, head, row = list(kept), 0, trie.Trie()
    for number, example in enumerate(kept):
        ids, first = example.ids.tobytes(), joined[head]
        added = first.branch_tokens + len(example.ids) - row.shared_with(ids)
        if number and example.is_branch and len(first.ids) + added <= room:
            joined[head] = first._replace(branch_tokens=added)
        else:
            joined[number], head, row = example._replace(is_branch=False), number, trie.Trie()
        row.add(ids)
    return joined


def fit_pair(sides: Sequence[WeightedTokens], limits: Limits, shares: bool, audit: Audit, where: str) -> list[Kept]:
    """Both sequences up to the ends of their replies, or neither: a cut reply would be judged by its start."""
    ends = [needed_length(side) or len(side.ids) for side in sides]
    first, second = (examples.encode(side.ids, side.mask)[:end] for side, end in zip(sides, ends, strict=True))
    if np.array_equal(first, second):
        audit.note("equal_replies", where)
        return []
    ids = [side.ids[:end].tobytes() for side, end in zip(sides, ends, strict=True)]
    shared = trie.common_prefix(*ids) if shares else 0
    length = sum(ends) - shared
    if max(ends) > limits.context and not limits.cuts:
        raise BadRow(limits.why_too_long("a reply with its prompt", max(ends), limits.context))
    if length > limits.longest_row and not limits.cuts:
        raise BadRow(limits.why_too_long("the pair", length, limits.longest_row))
    audit.longest = max(audit.longest, length)
    if length > limits.longest_row or max(ends) > limits.context:
        audit.note("pair_too_long", where)
        audit.supervised_tokens_cut += sum(int(side.mask.sum()) for side in sides)
        return []
    both = np.concatenate([side.ids[:end] for side, end in zip(sides, ends, strict=True)])
    weights = np.concatenate([side.weights[:end] for side, end in zip(sides, ends, strict=True)])
    return [Kept(both, weights, sum(ends), len(first), shared)]
