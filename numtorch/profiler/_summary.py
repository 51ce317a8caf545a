"""Where the time and the memory went, as numbers, as text and as a picture."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple

from numtorch.profiler._table import clipped, format_bytes, format_time, percent

_RANKED = 12
_LINE, _WIDTH, _BAR_START, _BAR_WIDTH = 22, 860, 230, 440
_COLOURS = "#3b6ea5", "#c9772b", "#4c8c5a"


class _Row(NamedTuple):
    label: str
    amount: str
    share: str
    length: float  # of its bar, from 0 to 1


def _rows(values: Mapping[str, float], show: Callable[[float], str]) -> list[_Row]:
    total, most = sum(values.values()), max(values.values(), default=0) or 1
    return [
        _Row(_printable(label), show(value), percent(value, total), value / most) for label, value in values.items()
    ]


def _printable(label: str) -> str:
    """XML has no way to write most control characters."""
    return clipped("".join(letter if letter.isprintable() else "?" for letter in label), 30)


@dataclass(frozen=True, repr=False)
class Summary:
    """One recording. Times are in microseconds, and memory in bytes."""

    time: dict[str, float]  # adds up to `wall_time`
    wall_time: float  # without `overhead`
    overhead: float  # the profiler's own time
    device_time: float  # in kernels on GPUs, beside the host's time
    memory: dict[str, int] | None  # on `device`, at its peak
    unrelated_memory: int
    device: str
    calls: dict[str, int]  # of each op, most first

    def _sections(self) -> Iterator[tuple[str, list[_Row]]]:
        title = f"Time: {format_time(self.wall_time)}, without {format_time(self.overhead)} in the profiler"
        title += f"; meanwhile {format_time(self.device_time)} in GPU kernels" * bool(self.device_time)
        yield title, _rows(self.time, format_time)
        if self.memory is None:
            yield "Memory: needs profile_memory=True", []
        else:
            title = f"Memory on {self.device} at the peak: {format_bytes(sum(self.memory.values()))}"
            title += f", without {format_bytes(self.unrelated_memory)} of other tensors" * bool(self.unrelated_memory)
            yield title, _rows(self.memory, format_bytes)
        yield f"Calls: {sum(self.calls.values())}, of {len(self.calls)} ops", _rows(self.calls, str)[:_RANKED]

    def __repr__(self) -> str:
        def line(row: _Row) -> str:
            return f"  {row.label:30} {row.amount:>10} {row.share:>7}  {'#' * round(30 * row.length)}".rstrip()

        return "\n\n".join("\n".join([title, *map(line, rows)]) for title, rows in self._sections())

    def _repr_svg_(self) -> str:
        """Notebooks show this."""
        parts, y = [], 0
        for (title, rows), colour in zip(self._sections(), _COLOURS, strict=True):
            y += _LINE * 3 // 2
            parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
            for row in rows:
                y += _LINE
                parts += [
                    f'<text x="{_BAR_START - 10}" y="{y}" text-anchor="end">{escape(row.label)}</text>',
                    f'<rect x="{_BAR_START}" y="{y - 13}" width="{_BAR_WIDTH * row.length:.1f}" height="16" '
                    f'fill="{colour}"/>',
                    f'<text x="{_WIDTH - 90}" y="{y}" text-anchor="end">{row.amount}</text>',
                    f'<text x="{_WIDTH - 16}" y="{y}" text-anchor="end">{row.share}</text>',
                ]
        size = f'width="{_WIDTH}" height="{y + _LINE}"'
        start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
        return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture, as SVG."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"save(): the picture is an SVG, so its name must end with .svg; got {os.fspath(path)!r}")
        Path(path).write_text(self._repr_svg_(), encoding="utf-8")
