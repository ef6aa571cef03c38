"""Plots for a page, as inline SVG. Each is empty if there is nothing to draw."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from stoker.explain.page import Html, text

Format = Callable[[float], str]
Point = tuple[float, float]

_HALF, _WIDE = 520, 1080
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 8, 20
_HEIGHT = 150
_BAR_ROW = 22
_COLOURS = 6
_FLAME_ROW, _LETTER = 20, 6.4


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if 0 < value < 0.9995 else f"{number(value)} s"


def lines(
    series: Mapping[str, Sequence[Point]],
    *,
    x: Format = seconds,
    y: Format = number,
    binary: bool = False,
    counts: bool = False,
    wide: bool = False,
) -> Html:
    """``binary`` puts the ticks of y at powers of two, for bytes. ``counts`` are whole numbers, and change in steps."""
    points = [point for each in series.values() for point in each]
    if not points:
        return Html("")
    width, floor = _WIDE if wide else _HALF, _HEIGHT - _BOTTOM
    across = _scale(min(at for at, _ in points), max(at for at, _ in points), _LEFT, width - _RIGHT)
    low, high = min(0.0, *(value for _, value in points)), max(value for _, value in points)
    ticks = _ticks(low, high, 3, binary=binary, least=1 if counts or binary else 0)
    up = _scale(ticks[0], ticks[-1], floor, _TOP)
    parts = [_rule(_LEFT, up(tick), width - _RIGHT, up(tick)) + _label(y(tick), _LEFT - 6, up(tick)) for tick in ticks]
    parts += _axis([at for at, _ in points], across, x, floor, width)
    for colour, each in enumerate(series.values()):
        parts.append(_path([(across(at), up(value)) for at, value in each], colour, stepped=counts))
    return _figure(width, _HEIGHT, parts, series)


def bars(
    labels: Sequence[str], series: Mapping[str, Sequence[float]], *, y: Format = number, wide: bool = False
) -> Html:
    """A horizontal bar for each label, with the series stacked. Negative values go to the left."""
    rows = list(zip(*series.values(), strict=True))
    if not rows:
        return Html("")
    width, longest = (_WIDE, 56) if wide else (_HALF, 28)
    left = 12 + _LETTER * min(longest, max(map(len, labels)))
    low = min(sum(min(0, value) for value in row) for row in rows)
    across = _scale(low, max(sum(max(0, value) for value in row) for row in rows), left, width - 76)
    parts = []
    for place, (label, row) in enumerate(zip(labels, rows, strict=True)):
        middle, ends = (place + 0.5) * _BAR_ROW, [0.0, 0.0]
        for colour, (name, value) in enumerate(zip(series, row, strict=True)):
            start, ends[value < 0] = ends[value < 0], ends[value < 0] + value
            if value:
                parts.append(_box(across(start), across(start + value), middle, 14, colour, f"{name}: {y(value)}"))
        parts.append(_label(label if len(label) <= longest else f"{label[: longest - 1]}…", left - 6, middle))
        parts.append(_label(y(sum(row)), across(ends[0]) + 6, middle, "start"))
    return _figure(width, len(rows) * _BAR_ROW, parts, series)


def timeline(tracks: Mapping[str, Sequence[tuple[float, float, str]]], kinds: Sequence[str]) -> Html:
    """A row for each track, of ``(start, end, kind)`` in seconds."""
    times = [at for spans in tracks.values() for span in spans for at in span[:2]]
    if not times:
        return Html("")
    row = max(4.0, min(20.0, 320 / len(tracks)))
    across, floor = _scale(min(times), max(times), _LEFT + 8, _WIDE - _RIGHT), row * len(tracks)
    parts = _axis(times, across, seconds, floor, _WIDE)
    for place, (name, spans) in enumerate(tracks.items()):
        middle = (place + 0.5) * row
        if place % math.ceil(12 / row) == 0:
            parts.append(_label(name, _LEFT + 2, middle))
        for start, end, kind in spans:
            tip = f"{kind}: {seconds(end - start)}"
            parts.append(_box(across(start), across(end), middle, 0.7 * row, kinds.index(kind), tip))
    return _figure(_WIDE, floor + _BOTTOM, parts, kinds)


def flames(stacks: Iterable[tuple[Sequence[str], float]]) -> Html:
    """Each stack has its names, outermost first, and its seconds. A callee hangs beneath its caller."""
    ordered = sorted((tuple(names), spent) for names, spent in stacks)
    total = sum(spent for _, spent in ordered)
    parts, rows = [], 0
    for depth in range(max(len(names) for names, _ in ordered) if total else 0):
        end = 0.0
        for path, group in itertools.groupby([(names[: depth + 1], each) for names, each in ordered], lambda x: x[0]):
            spent = sum(each for _, each in group)
            start, end = end, end + _WIDE * spent / total
            if len(path) > depth and end - start >= 1:
                rows = depth + 1
                parts.append(_flame(path[-1], start, end, depth, f"{spent / total:.1%}, {seconds(spent)}"))
    return _figure(_WIDE, rows * _FLAME_ROW, parts, ()) if parts else Html("")


def _flame(name: str, start: float, end: float, depth: int, amount: str) -> str:
    middle, room = (depth + 0.5) * _FLAME_ROW, int((end - start - 8) / _LETTER)
    box = _box(start, end, middle, _FLAME_ROW - 1, zlib.crc32(text(name).encode()), f"{name}: {amount}")
    label = _label(name if len(name) <= room else f"{name[: room - 1]}…", start + 4, middle, "start")
    return f'<g class="flame">{box}{label * (room >= 3)}</g>'


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * (value - low) / ((high - low) or 1)


def _ticks(low: float, high: float, count: int, *, binary: bool = False, least: float = 0) -> list[float]:
    """Round values that span ``low`` to ``high``."""
    rough = max((high - low) / count, least) or 1.0
    if binary:
        step = 2.0 ** math.ceil(math.log2(rough))
    else:
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _axis(values: Sequence[float], across: Callable[[float], float], x: Format, floor: float, width: int) -> list[str]:
    low, high = min(values), max(values)
    names = {x(tick): tick for tick in reversed(_ticks(low, high, width // 80)) if low <= tick <= high}
    return [
        _rule(across(at), 0, across(at), floor) + _label(name, across(at), floor + 11, "middle")
        for name, at in names.items()
    ]


def _path(points: Sequence[Point], colour: int, *, stepped: bool) -> str:
    if not points:
        return ""
    moves = "".join(f"H{x:.1f}V{y:.1f}" if stepped else f"L{x:.1f} {y:.1f}" for x, y in points)
    style = f"fill:none;stroke:var(--c{colour % _COLOURS});stroke-width:2;stroke-linejoin:round;stroke-linecap:round"
    return f'<path d="M{points[0][0]:.1f} {points[0][1]:.1f}{moves}" style="{style}"/>'


def _box(start: float, end: float, middle: float, height: float, colour: int, tip: str) -> str:
    return (
        f'<rect x="{min(start, end):.1f}" y="{middle - height / 2:.1f}" width="{max(0.4, abs(end - start) - 0.5):.1f}" '
        f'height="{height:.1f}" style="fill:var(--c{colour % _COLOURS})"><title>{text(tip)}</title></rect>'
    )


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="rule" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def _label(value: str, x: float, middle: float, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" text-anchor="{anchor}">{text(value)}</text>'


def _figure(width: int, height: float, parts: list[str], names: Iterable[str]) -> Html:
    keys = [
        f'<span><i style="background:var(--c{colour % _COLOURS})"></i>{text(name)}</span>'
        for colour, name in enumerate(names)
    ]
    legend = f'<div class="legend">{"".join(keys)}</div>' if len(keys) > 1 else ""
    return Html(f'<svg viewBox="0 0 {width} {height:.0f}" role="img">{"".join(parts)}</svg>{legend}')
