"""The geometry of a line chart, ready for SVG."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 46, 346, 8, 168
MOST_POINTS = 300
# Values that span more than this factor get a logarithmic axis.
WIDE_RANGE = 100

Lines = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Curve:
    colour: int
    points: list[tuple[float, float]]
    band: list[tuple[float, float]]
    """The outline of the extremes, where a point is the mean of several steps."""


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: Sequence[tuple[Lines, str]], may_be_logarithmic: bool = False) -> Chart | None:
    """A curve for each pair of metrics lines and a key, coloured by its place. None if no line has its key."""
    data = [[(line["step"], line[key]) for line in lines if key in line] for lines, key in series]
    if not (values := [value for points in data for _, value in points]):
        return None
    least, most = min(values), max(values)
    is_logarithmic = may_be_logarithmic and 0 < least < most / WIDE_RANGE
    if is_logarithmic:
        low, high = math.floor(math.log10(least)), math.ceil(math.log10(most))
        y_ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / 6))]
        y_ticks += [y_ticks[-1] * y_ticks[1] / y_ticks[0]] * (y_ticks[-1] < most)
    else:
        y_ticks = _round_ticks(least if may_be_logarithmic else min(least, 0), most)
    x_ticks = _round_ticks(0, max(points[-1][0] for points in data if points), 1)
    x, y = _scale(x_ticks, LEFT, RIGHT, float), _scale(y_ticks, BOTTOM, TOP, math.log10 if is_logarithmic else float)

    def curve(colour: int, points: list[tuple[int, float]]) -> Curve:
        size = math.ceil(len(points) / MOST_POINTS)
        groups = [tuple(zip(*points[i : i + size], strict=True)) for i in range(0, len(points), size)]
        mean, top, bottom = (
            [(x(statistics.fmean(steps)), y(pick(values))) for steps, values in groups]
            for pick in (statistics.fmean, max, min)
        )
        return Curve(colour, mean, top + bottom[::-1] if size > 1 else [])

    return Chart(
        title + " (log scale)" * is_logarithmic,
        [curve(colour, points) for colour, points in enumerate(data) if points],
        [(x(tick), _label(tick)) for tick in x_ticks],
        [(y(tick), _label(tick)) for tick in y_ticks],
    )


def loss_chart(lines: Lines) -> Chart | None:
    return chart("Loss", [(lines, "learning/loss"), (lines, "eval/avg_loss")], may_be_logarithmic=True)


def _round_ticks(least: float, most: float, finest: float = 0) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    rough = max((most - least) / 5, abs(most) / 1000, finest, 1e-30) if least or most else 1
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(least / gap)
    # The slack keeps float32's 0.00010000001 from asking for a tick of its own.
    return [gap * n for n in range(first, max(math.ceil(most / gap - 1e-4), first + 1) + 1)]


def _scale(ticks: list[float], start: float, end: float, warp: Callable[[float], float]) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: round(start + (end - start) * (warp(value) - low) / (high - low), 1)


def _label(value: float) -> str:
    if abs(value) >= 10_000:
        return f"{value / 1e6:.4g}M" if abs(value) >= 1e6 else f"{value / 1e3:.4g}k"
    if 0 < abs(value) < 1e-3:  # 0.00015 is wider than the axis's margin.
        digits, _, power = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:.4g}"
