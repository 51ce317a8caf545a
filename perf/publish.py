"""Write the saved results of runs on two threads, and of one on one, into the docs, and draw their chart."""

import argparse
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import results
import sweep
from results import Row, table

DOCS = Path(__file__).parents[1] / "docs"


def by_family(rows: Sequence[Row]) -> dict[str, list[Row]]:
    families: dict[str, list[Row]] = {}
    for row in rows:
        families.setdefault(row.family, []).append(row)
    return families


def compiled_section(rows: Sequence[Row]) -> str:
    return results.score_table([row for row in rows if row.is_compiled]) + "\n" + results.compiled_table(rows)


def sections(rows: list[Row], alone: list[Row]) -> dict[str, str]:
    """Those for which there are rows."""
    swept = [row for row in rows if "The sweep" in row.sets]
    apart = {name: [row for row in rows if row.family.lower() == name] for name in ("transforms", "export")}
    compared = [
        row for row in results.compared(rows) if "The sweep" not in row.sets and row.family.lower() not in apart
    ]
    on_one = {(row.family, row.name): f"{row.ratio():.2f}" for row in results.compared(alone)}

    def more(row: Row) -> list[str]:
        return [on_one.get((row.family, row.name), "")] * bool(alone)

    def lines(some: Sequence[Row]) -> Iterator[list[str]]:
        return ([*row.cells(), *more(row)] for row in some)

    def ratios(row: Row) -> list[str]:
        return [row.family, row.name, f"{row.ratio():.2f}", *more(row)]

    last = ["On one thread"] * bool(alone)
    headings = [*results.HEADINGS, *last]
    lost = sorted((row for row in compared if round(row.ratio(), 2) > 1), key=Row.ratio, reverse=True)
    found = {
        "scores": results.score_table(swept + compared)
        + ("\nOn one thread:\n\n" + results.score_table(alone)) * bool(alone),
        "sweep": sweep.summary(swept) + "\n" + sweep.report(swept, 25),
        "compiled": compiled_section(rows),
        "distributed": results.distributed_table(rows),
        "lost": table(["Family", "Case", "Over PyTorch", *last], map(ratios, lost)),
        "inference": results.score_table([row for row in rows if row.family == "Inference"])
        + "\n"
        + results.inference_table(rows),
        "scaling": results.scaling_table(rows),
        "rows": "\n".join(
            f"### {family}\n\n{table(headings, lines(some))}" for family, some in by_family(compared).items()
        ),
    }
    for name, own in apart.items():
        found[name] = results.score_table(own) + "\n" + table(results.HEADINGS[:4], (row.cells()[:4] for row in own))
    return {name: text for name, text in found.items() if re.search(r"--- \|\n\|", text)}


def draw(rows: list[Row], path: Path) -> None:
    families = by_family([row for row in results.compared(rows) if row.sets and "The sweep" not in row.sets])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    for line, some in enumerate(families.values()):
        ratios = [row.ratio() for row in some]
        heights = [line + shift for shift, _ in zip(itertools.cycle((0, -0.15, 0.15)), ratios)]
        dots = axes.scatter(ratios, heights, s=14, alpha=0.6, color="tab:blue", linewidths=0)
        mean = axes.scatter(statistics.geometric_mean(ratios), line, marker="|", s=260, color="black")
    ticks = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2]
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(families)), families)
    axes.set(xlabel="numtorch over PyTorch, on two threads (lower is better)", ylim=(len(families) - 0.5, -0.5))
    axes.legend([dots, mean], ["a case", "geometric mean"], loc="lower left")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("two_threads", type=Path, nargs="+")
    parser.add_argument("--one-thread", type=Path)
    arguments = parser.parse_args()
    rows = [row for path in arguments.two_threads for row in results.load(path)]
    for name, section in sections(rows, results.load(arguments.one_thread) if arguments.one_thread else []).items():
        page = DOCS / (f"{name}.md" if name in ("inference", "transforms", "export") else "performance.md")
        before, _, after = re.split(f"<!-- /?{name} -->\n", page.read_text())
        page.write_text(f"{before}<!-- {name} -->\n{section}<!-- /{name} -->\n{after}")
    if any("The sweep" in row.sets for row in rows):  # a whole run
        draw(rows, DOCS / "performance.svg")


if __name__ == "__main__":
    main()
