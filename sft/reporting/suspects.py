"""Finding the training rows that are likely to be wrong: those that a model resists, and those that disagree."""

from collections import defaultdict

import numpy as np

from sft.data.examples import Examples

# A loss is compared with those of about this many examples that were trained on at about the same time.
NEIGHBOURS = 128
# A lower usual loss counts as this. By then the model knows most rows by heart, wrong ones too, and ratios are noise.
LEARNED_LOSS = 0.1
LABEL_SAMPLE, LONGEST_LABEL_TOKENS = 2000, 24


def suspicion(visits: np.ndarray, examples: Examples) -> np.ndarray:
    """For each example: its loss as a multiple of its neighbours' mean, averaged over its visits. NaN if it had none.

    Losses fall as training goes on, so without that comparison the first steps' examples would all look wrong.
    """
    losses, tokens = visits["loss"].astype(float), examples.index["supervised"]
    if has_labels(examples) and not examples.index["second"].any():
        # A label is one choice however it is spelled, and a mean over its tokens would hide a long wrong one.
        losses *= tokens[visits["example"]] / tokens.mean()
    sums, places = np.concatenate([[0], np.cumsum(losses)]), np.arange(len(losses))
    # The window narrows at the ends to stay centred, since losses fall fastest at the start.
    reach = np.clip(np.minimum(places, places[::-1]), NEIGHBOURS // 8, NEIGHBOURS // 2)
    start, stop = np.maximum(places - reach, 0), np.minimum(places + reach + 1, len(losses))
    usual = (sums[stop] - sums[start]) / (stop - start)
    ratios = np.bincount(visits["example"], losses / np.maximum(usual, LEARNED_LOSS), len(examples))
    counts = np.bincount(visits["example"], minlength=len(examples))
    return np.divide(ratios, counts, out=np.full(len(examples), np.nan), where=counts > 0)


def most_suspect(scores: np.ndarray, examples: Examples) -> np.ndarray:
    """Of each record that has a score, the example with the highest. The highest of all comes first."""
    ranked = np.argsort(-scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]
    firsts = np.unique(examples.index[["source", "row"]][ranked], return_index=True)[1]
    return ranked[np.sort(firsts)]


def last_reply(ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens before a sequence's last supervised stretch, and those of that stretch."""
    start, end = np.flatnonzero(np.diff(mask, prepend=False, append=False))[-2:]
    return ids[:start], ids[start:end]


def conflicts(examples: Examples) -> list[list[list[int]]]:
    """The prompts that have several replies: for each, the examples of each reply. Those with most rows come first.

    Two pairs conflict only if they rank the same two replies in opposite ways.
    """
    index = examples.index
    ends = np.flatnonzero(np.append(~index["continues"][1:], True))  # A record's last reply is in its last example.
    prompts, wholes = index["groups"][ends, -2], index["groups"][ends, -1]
    shared, counts = np.unique(np.unique(np.stack([prompts, wholes], axis=1), axis=0)[:, 0], return_counts=True)
    found: dict[tuple, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number in ends[np.isin(prompts, shared[counts > 1])].tolist():
        (prompt, reply), *rejected = (last_reply(*side) for side in examples.sequences(number))
        if len(prompt) <= 1:  # It is learned whole, and has no reply.
            continue
        # The digest of a prompt leaves its tools and calls out.
        tools = prompt.tobytes() if index["has_tools"][number] else b""
        pair = frozenset([reply.tobytes(), rejected[0][1].tobytes()]) if rejected else None
        found[int(index["groups"][number, -2]), tools, pair][reply.tobytes()].append(number)
    conflicting = [sorted(replies.values(), key=len, reverse=True) for replies in found.values() if len(replies) > 1]
    return sorted(conflicting, key=lambda replies: sum(map(len, replies)), reverse=True)


def has_labels(examples: Examples) -> bool:
    """Whether the replies are a few short texts that recur."""
    sample = range(0, len(examples), max(1, len(examples) // LABEL_SAMPLE))
    replies = [last_reply(*examples.sequences(number)[0])[1] for number in sample]
    labels = {reply.tobytes() for reply in replies}
    return 1 < len(labels) <= len(replies) / 2 and max(map(len, replies)) <= LONGEST_LABEL_TOKENS
