"""Reading scripts and notebooks as syntax trees, with IPython's own commands left out."""

from __future__ import annotations

import ast
import json
import re
from pathlib import Path

SUFFIXES = (".py", ".ipynb")
_COMMAND = re.compile(rb"^(\s*)(?:(?:[\w, ]+=\s*)?[!%?].*|[\w.]+\?\??\s*)$")
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!(time|timeit|capture|prun)\b)")


def _parse(source: bytes, name: str) -> ast.Module:
    """A line of Python may start with `%` too, so only the lines that Python refuses are taken for commands."""
    lines = source.splitlines()
    while True:
        try:
            return ast.parse(b"\n".join(lines), name)
        except SyntaxError as error:
            place = (error.lineno or 0) - 1
            if not (0 <= place < len(lines) and (command := _COMMAND.match(lines[place]))):
                raise
            lines[place] = command[1] + b"pass"


def _code_cells(source: bytes) -> dict[int, str]:
    try:
        cells = enumerate(json.loads(source)["cells"], 1)
        return {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (KeyError, TypeError) as error:
        raise ValueError("it is no notebook of format 4") from error


def read(path: Path) -> tuple[ast.Module, dict[int, str]]:
    """A file's tree and, for a notebook, the cell and line that each line of the tree came from."""
    if path.suffix != ".ipynb":
        return _parse(path.read_bytes(), str(path)), {}
    body: list[ast.stmt] = []
    places: dict[int, str] = {}
    for number, text in _code_cells(path.read_bytes()).items():
        if not _OTHER_LANGUAGE.match(text):
            start, source = len(places), text.encode()
            body += ast.increment_lineno(_parse(source, f"cell {number}"), start).body
            places |= {start + line: f"cell {number}:{line}" for line in range(1, len(source.splitlines()) + 1)}
    return ast.Module(body, []), places
