"""Rewards for sampled replies: the user's functions, called as TRL calls them, and the built-in scores."""

import asyncio
import copy
import functools
import inspect
import math
import statistics
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sft.config.code import code_digest, load_names
from sft.config.objects import FROM_PYTHON, RewardFunction
from sft.config.schema import NEED_NO_REFERENCE
from sft.errors import RunFailed, UserError, did_you_mean
from sft.metrics.answers import Answer
from sft.metrics.own_scores import part_name
from sft.metrics.scores import BUILT_IN

REWARD = "reward"
# What a function is given besides the data's columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
SHOWN_CHARACTERS = 200


class Sample(NamedTuple):
    """A reply to one row's prompt."""

    where: str
    """The row's `file:line`."""
    prompt: Any
    completion: Any
    """Text if `prompt` is, and otherwise a list of one message."""
    ids: list[int]
    """With the stop token, unless it was cut off."""
    cells: Mapping[str, Any]
    """The row's columns."""
    answer: Answer


class Scored(NamedTuple):
    rewards: list[float | None]
    """For each sample, the sum of the rewards that apply to it. None if none does."""
    parts: dict[str, list[float | None]]
    """If there are several rewards, each one's values."""
    logged: dict[str, list[float]]
    """What the functions gave to `log_metric`."""

    def means(self) -> dict[str, float]:
        """By the names under which they are logged."""
        return {name: mean_reward(values) for name, values in self._named(self.logged | self.parts).items()}

    def of_sample(self, index: int) -> dict[str, float]:
        found = {name: values[index] for name, values in self._named(self.parts).items()}
        return {name: value for name, value in found.items() if value is not None}

    def _named(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {REWARD: self.rewards} | {part_name(REWARD, name): values for name, values in parts.items()}


class Rewards:
    def __init__(self, entries: Sequence[str], given: Mapping[str, RewardFunction]) -> None:
        """`entries` is the key `reward`. A function that `given` lacks is loaded from its file."""
        self.names: list[str] = []
        self.functions: dict[str, RewardFunction] = {}
        """Those that the user wrote."""
        load = functools.cache(functools.partial(load_names, "reward"))
        for entry in entries:
            source, _, name = entry.rpartition(":")
            if name in self.names:
                raise UserError(f"reward: two rewards have the name {name}. Give each function a name of its own.")
            if not source and name not in BUILT_IN:
                raise UserError(
                    f"reward: there is no {name}.{did_you_mean(name, BUILT_IN)} Use {', '.join(BUILT_IN)}, or a "
                    "function of your own, as file.py:function."
                )
            if source == FROM_PYTHON and name not in given:
                raise UserError(f"The reward {name} was given from Python, and is not stored. Set reward.")
            self.names.append(name)
            if source:
                self.functions[name] = given[name] if name in given else load(source).get(name)  # type: ignore
                if not callable(self.functions[name]):
                    raise UserError(f"reward: {source} has no function {name}.")

    def digest(self) -> str:
        """Take it before the functions are called, which may change their state."""
        return code_digest([self.names, self.functions])

    @property
    def needs_reference(self) -> bool:
        return any(name not in self.functions and name not in NEED_NO_REFERENCE for name in self.names)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a function that needs an argument which the data has no column for."""
        for name, function in self.functions.items():
            for x in inspect.signature(function).parameters.values():
                is_needed = x.default is x.empty and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
                if is_needed and x.name not in (*ARGUMENTS, *columns):
                    raise UserError(
                        f"reward: {name} takes {x.name}, which is not among the columns {', '.join(columns)}. A "
                        f"reward is written as {name}(prompts, completions, **kwargs), takes any column by its name, "
                        "and returns a list with a number for each completion."
                    )

    def score(self, samples: Sequence[Sample], columns: Collection[str], step: int = 0, steps: int = 1) -> Scored:
        """`columns` are all that the data has. Raises `RunFailed`, with the function and the row, if a reward fails."""
        logged = defaultdict(list)
        extras = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda column, values: None,  # TRL adds these to a table of completions.
        }
        by_reward = {name: self._values(name, samples, columns, extras) for name in self.names}
        applying = ([x for x in values if x is not None] for values in zip(*by_reward.values(), strict=True))
        totals = [math.fsum(values) if values else None for values in applying]
        finite = {name: [x for x in values if math.isfinite(x)] for name, values in logged.items()}
        return Scored(totals, by_reward if len(by_reward) > 1 else {}, finite)

    def _values(
        self, name: str, samples: Sequence[Sample], columns: Collection[str], extras: Mapping[str, Any]
    ) -> list[float | None]:
        if name not in self.functions:
            return [BUILT_IN[name]([sample.answer]) for sample in samples]
        call = functools.partial(_call, self.functions[name], columns, extras)
        try:
            values = call(samples)
        except Exception as error:  # The user's code may raise anything.
            raise RunFailed(f"The reward {name} raised {error!r} on {_find_failing(call, samples, error)}.") from error
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise RunFailed(
                f"The reward {name} must return a list with a number for each of the {len(samples)} completions, but "
                f"returned {repr(values)[:SHOWN_CHARACTERS]} for {_rows(samples)}."
            )
        return [_as_number(name, *pair) for pair in zip(values, samples, strict=True)]


def mean_reward(rewards: Sequence[float | None]) -> float:
    """Of the samples that have one, and 0 if none has."""
    return statistics.fmean([x for x in rewards if x is not None] or [0])


def advantages(rewards: Sequence[float | None]) -> tuple[np.ndarray, float]:
    """How much better each of a group's samples is than their mean, in standard deviations, and that deviation."""
    known = [x for x in rewards if x is not None]
    if len(set(known)) < 2:
        return np.zeros(len(rewards)), 0.0
    mean, deviation = statistics.fmean(known), statistics.stdev(known)
    return np.array([0 if x is None else (x - mean) / (deviation + 1e-4) for x in rewards]), deviation


def _call(
    function: RewardFunction, columns: Collection[str], extras: Mapping[str, Any], samples: Sequence[Sample]
) -> Any:
    arguments = {column: [x.cells.get(column) for x in samples] for column in columns if column != "prompt"}
    arguments |= {"prompts": [x.prompt for x in samples], "completions": [x.completion for x in samples]}
    arguments |= {"completion_ids": [x.ids for x in samples]}
    # The function may change what it is given, and the rows are used again.
    arguments = {name: list(map(copy.deepcopy, values)) for name, values in arguments.items()} | dict(extras)
    parameters = inspect.signature(function).parameters
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    values: Any = function(**arguments)
    if inspect.iscoroutine(values):
        values = asyncio.run_coroutine_threadsafe(values, _event_loop()).result()
    return values.tolist() if hasattr(values, "tolist") else values


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client's connections belong to it. In a notebook this thread has one already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _find_failing(call: Any, samples: Sequence[Sample], error: Exception) -> str:
    """A function gets many samples at once, so it is tried on each to find the one that it fails on."""
    for sample in samples:
        try:
            call([sample])
        except Exception as again:  # noqa: BLE001 (the first error is raised)
            if type(again) is type(error):
                return _describe(sample)
    return f"one of {_rows(samples)}"


def _as_number(name: str, value: Any, sample: Sample) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or isinstance(value, np.str_) or np.ndim(value) or not math.isfinite(value):
        raise RunFailed(
            f"The reward {name} returned {repr(value)[:SHOWN_CHARACTERS]} for {_describe(sample)}. It must return a "
            "finite number, or None where it does not apply."
        )
    return float(value)


def _describe(sample: Sample) -> str:
    return f"{sample.where}, with the reply {sample.answer.text[:SHOWN_CHARACTERS]!r}"


def _rows(samples: Sequence[Sample]) -> str:
    return ", ".join(dict.fromkeys(sample.where for sample in samples))
