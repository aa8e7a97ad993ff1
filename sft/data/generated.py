"""Data that needs no file: the demo set, and random tokens."""

import json
import random
from typing import Any

import numpy as np

from sft.data.examples import Examples

DEMO_TRAIN_ROWS, DEMO_EVAL_ROWS = 512, 24
_ITEMS = ("lamps", "chairs", "kettles", "ladders", "blankets", "pencils", "helmets", "candles", "baskets", "mirrors")
_COLOURS = ("red", "green", "blue", "black", "white", "yellow", "grey", "orange")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Osaka", "Porto", "Quito", "Dublin", "Nairobi", "Toronto", "Mumbai")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SENTENCES = (
    "Send {count} {colour} {item} to {city} by {day}.",
    "On {day}, the shop in {city} needs {count} {colour} {item}.",
    "We are out of {colour} {item} in {city}. Can {count} arrive on {day}?",
    "{city} ordered {count} {item}, all {colour}, for {day}.",
)


def demo_rows() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Train and eval conversations that turn an order into JSON. No order is in both."""
    draw, rows = random.Random(0), {}
    while len(rows) < DEMO_TRAIN_ROWS + DEMO_EVAL_ROWS:
        order = {
            "item": draw.choice(_ITEMS),
            "colour": draw.choice(_COLOURS),
            "count": draw.randint(2, 99),
            "city": draw.choice(_CITIES),
            "day": draw.choice(_DAYS),
        }
        question, answer = f"Log this order: {draw.choice(_SENTENCES).format(**order)}", json.dumps(order)
        rows[answer] = {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    listed = list(rows.values())
    return listed[:DEMO_TRAIN_ROWS], listed[DEMO_TRAIN_ROWS:]


def synthetic_examples(name: str, count: int, length: int, vocab_size: int, seed: int) -> Examples:
    """Examples of random tokens, all supervised, that each fill a row."""
    ids = np.random.default_rng([seed, *name.encode()]).integers(vocab_size, size=(count, length), dtype=np.int32)
    return Examples.of(name, [(sequence, np.arange(length) > 0) for sequence in ids])
