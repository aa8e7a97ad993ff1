"""Which records are held out for eval. Records that open alike form a group, and a group stays on one side."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sft.data.dialects.records import Tokenized
from sft.data.examples import GROUP_LEVELS, Examples
from sft.rendering.conversation import Conversation
from sft.rendering.images import images_in

# A group is too large if it has over half of the records, or over this share of them and more than this many.
LARGE_SHARE, LARGE_COUNT = 0.1, 32
# Records with one and the same prompt are parted only if they are nearly all.
ONE_PROMPT_SHARE = 0.8


def record_digest(record: Mapping[str, Any], content: Conversation | Tokenized | str = "") -> int:
    """Names a record as its source gives it, wherever in a file it stands and however it is then read."""
    images = _image_digests(content)
    return _digest([dict(record), images] if images else dict(record))


def group_keys(content: Conversation | Tokenized | str) -> tuple[int, ...]:
    """Digests of ever more of a record: its first user turn, its first two, its whole prompt, and all of it.

    With images, the first is of its first image alone, so that all questions about one stay on one side.
    """
    if isinstance(content, str):
        return (_digest([_normalised(content)]),) * GROUP_LEVELS
    if isinstance(content, Tokenized):
        ids, first_reply = content.ids.tolist(), int(content.mask[1:].argmax()) + 1 if len(content.ids) > 1 else 1
        return (*(_digest(ids[:first_reply] if first_reply > 1 else ids),) * (GROUP_LEVELS - 1), _digest(ids))
    texts = [_normalised(message["content"]) for message in content.messages]
    roles = [message["role"] for message in content.messages]
    users = [text for text, role in zip(texts, roles, strict=True) if role == "user"] or ["\n".join(texts)]
    prompt = texts[:-1] if roles[-1:] == ["assistant"] and texts[1:] else texts
    if images := _image_digests(content):
        return _digest(images[:1]), *(_digest([images, part]) for part in (users[:2], prompt, content.messages))
    return _digest(users[:1]), _digest(users[:2]), _digest(prompt), _digest(content.messages)


def choose_records(examples: Examples, fraction: float) -> np.ndarray:
    """The records to hold out: those of the groups whose key lies in the lowest `fraction` of all possible keys.

    So a group's side does not depend on the other records, except that each side gets at least one group.
    """
    records, first = np.unique(examples.index["record"], return_index=True)
    keys = examples.index["groups"][first]
    groups = _prompt_groups(keys)
    groups = np.where(_sizes(groups) > ONE_PROMPT_SHARE * len(groups), keys[:, -1], groups)
    # A group that stays too large is trained on, if there is any other to hold out.
    may_be_held = ~_is_large(groups) | _is_large(groups).all()
    held = may_be_held & (groups <= max(np.uint64(int(fraction * 2**64)), groups[may_be_held].min()))
    return records[held & (groups != groups.max()) if held.all() else held]


def also_in_training(train: Examples, eval: Examples) -> np.ndarray:
    """The eval examples, one for each line, whose group of prompts has a record in training."""
    records = np.concatenate([train.index["record"], eval.index["record"]])
    keys = np.concatenate([train.index["groups"], eval.index["groups"]])
    _, first, places = np.unique(records, return_index=True, return_inverse=True)
    groups = _prompt_groups(keys[first])[places]
    leaked = np.flatnonzero(np.isin(groups[len(train) :], groups[: len(train)]))
    return leaked[np.unique(eval.index[["source", "row"]][leaked], return_index=True)[1]]


def _image_digests(content: Conversation | Tokenized | str) -> list[str]:
    return [image.digest for image in images_in(content.messages)] if isinstance(content, Conversation) else []


def _prompt_groups(keys: np.ndarray) -> np.ndarray:
    """Each record's group. One that is too large is divided by more of the prompt."""
    groups = keys[:, 0]
    for level in range(1, GROUP_LEVELS - 1):
        groups = np.where(_is_large(groups), keys[:, level], groups)
    return groups


def _is_large(groups: np.ndarray) -> np.ndarray:
    return _sizes(groups) > min(len(groups) / 2, max(LARGE_SHARE * len(groups), LARGE_COUNT))


def _sizes(groups: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[places]


def _normalised(text: str) -> str:
    return " ".join(text.split())


def _digest(value: Any) -> int:
    # An object that JSON cannot hold may print its address, which differs from run to run.
    text = json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
