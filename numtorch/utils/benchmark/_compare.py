"""Tables of measurements."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from numtorch.utils.benchmark._measurement import Measurement, select_unit, trim_sigfig, unit_to_english

Row = tuple[int, str, str]  # threads, environment and name
Cells = dict[tuple[Row, str], Measurement]
# For times of up to so many times the best: bold green, bold blue, plain, dim red, bold red.
_COLOURS = {1.01: "\x1b[92m\x1b[1m", 1.1: "\x1b[34m\x1b[1m", 2: "", 5: "\x1b[2m\x1b[91m", math.inf: "\x1b[31m\x1b[1m"}


def _width(text: str) -> int:
    return len(re.sub(r"\x1b\[\d+m", "", text))


class Compare:
    """A table for each label, with a row for each sub-label and environment, and a column for each description."""

    def __init__(self, results: Iterable[Measurement]) -> None:
        self._results: list[Measurement] = []
        self._trims = self._highlights = False
        self._colours_rows: bool | None = None
        self.extend_results(results)

    def extend_results(self, results: Iterable[Measurement]) -> None:
        for each in results:
            if not isinstance(each, Measurement):
                raise ValueError(f"Compare(): expected a Measurement, not {type(each).__name__}")
            self._results.append(each)

    def trim_significant_figures(self) -> None:
        """Show only the figures that the spread of the times supports."""
        self._trims = True

    def colorize(self, rowwise: bool = False) -> None:
        """Colour each time by how it compares with the best of its column, or of its row."""
        self._colours_rows = rowwise

    def highlight_warnings(self) -> None:
        """Mark noisy times."""
        self._highlights = True

    def print(self) -> None:
        print(self)

    def __str__(self) -> str:
        tables: dict[str, list[Measurement]] = {}
        for each in Measurement.merge(self._results):
            tables.setdefault(each.label or "", []).append(each)
        return "\n".join(self._table(label, results) for label, results in tables.items())

    def _column(self, cells: Cells, rows: list[Row], name: str, size: float) -> list[str]:
        own = {row: cells[row, name] for row in rows if (row, name) in cells}
        decimals = 1
        if self._trims:
            spare = (each.significant_figures - len(str(int(each.median / size))) for each in own.values())
            decimals = max(min(spare), 0)
        texts = dict.fromkeys(rows, "")
        for row, each in own.items():
            value = trim_sigfig(each.median / size, each.significant_figures) if self._trims else each.median / size
            texts[row] = f"{value:.{decimals}f}"
            if self._highlights and each.has_warnings:
                texts[row] += f" (! {each.iqr / each.median:.0%})"
            if self._colours_rows is not None:
                best = min(
                    rival.median
                    for (place, column), rival in cells.items()
                    if (place == row if self._colours_rows else (place[0], column) == (row[0], name))
                )
                if colour := next(code for most, code in _COLOURS.items() if each.median / best <= most):
                    texts[row] = f"{colour}{texts[row]}\x1b[0m"
        width = max(map(_width, texts.values()))
        total = max(width, len(name))
        left = {text: len(("x" * width).center(total).rstrip()) - _width(text) for text in texts.values()}
        return [name.center(total), *(" " * left[t] + t + " " * (total - left[t] - _width(t)) for t in texts.values())]

    def _table(self, label: str, results: Sequence[Measurement]) -> str:
        unit, size = select_unit(min(each.median for each in results))
        cells = {((each.num_threads, each.env, each.as_row_name), each.description or ""): each for each in results}
        rows = sorted(dict.fromkeys(row for row, _ in cells), key=lambda row: row[:2])
        margin = max(len(env) for _, env, _ in rows) + 4 if len({row[1] for row in rows}) > 1 else 4
        names = ["", *(f"({env})".ljust(margin) + name if margin > 4 else " " * margin + name for _, env, name in rows)]
        columns = [self._column(cells, rows, name, size) for name in dict.fromkeys(name for _, name in cells)]
        first = [f"  {name:<{max(map(len, names))}}" for name in names]
        header, *body = ("  |  ".join(parts) for parts in zip(first, *columns, strict=True))
        lines = [f"[{f' {label} '.center(len(header) - 2, '-')}]", header]
        for place, (row, line) in enumerate(zip(rows, body, strict=True)):
            if not place or rows[place - 1][0] != row[0]:
                lines.append(f"{row[0]} threads: ".ljust(len(header), "-"))
            lines.append(line)
        lines += ["", f"Times are in {unit_to_english(unit)}s ({unit})."]
        if self._highlights and any(each.has_warnings for each in results):
            lines.append("(! XX%) marks a noisy time, with its interquartile range as a share of its median.")
        return "\n".join(lines) + "\n"
