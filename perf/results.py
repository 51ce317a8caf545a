"""What a run of the benchmarks found, and the limits that it is held to."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    mean: float
    worst: float
    peer: str = "PyTorch"


INTEL_PATH, ENGINE = "PyTorch on Intel's path", "the fastest engine"
# For numtorch's figure over the peer's: their geometric mean over a set, and each one.
SETS = {
    "The sweep": Limits(0.45, 1.5),
    "Real models, float32": Limits(0.55, 0.85),
    "Real models, float32, MKL's Intel path": Limits(0.75, 1.1, INTEL_PATH),
    "Real models, bfloat16": Limits(0.65, 1.0),
    "Whole steps": Limits(0.55, 0.75),
    "New sizes": Limits(1.5, 1.5),
    "First run, from wheel": Limits(0.7, 0.7),
    "First run, from source": Limits(2.0, 2.0),
    "Inference": Limits(0.9, 1.2, ENGINE),
    "Inference, untuned": Limits(0.9, 1.2, ENGINE),
    "Transforms": Limits(0.9, 0.9),
    "Compiled transforms": Limits(0.5, 0.5),
    "Sparse products": Limits(0.8, 0.8),
    "Flex attention": Limits(0.9, 0.9),
    "Exporting": Limits(0.5, 0.5),
    "Exported files": Limits(1.1, 1.1),
    "Kernels": Limits(0.6, 1.25),
    "Models": Limits(0.7, 1.0),
    "Tiny ops": Limits(1.25, 2.0),
    "Large GEMM": Limits(1.05, 1.05, "OpenBLAS"),
    "Peak memory": Limits(1.0, 1.0),
    "Compiled": Limits(0.8, 1.1, "torch.compile"),
    "Gain of compiling": Limits(1.0, 1.0, "numtorch eager"),
    "First compiled step": Limits(1.0, 1.0, "torch.compile"),
}


class Row(NamedTuple):
    name: str
    family: str
    figures: dict[str, float]  # by library
    sets: Sequence[str] = ()
    unit: str = "s"  # or "B"; or "times", for how time and memory grow, and how the algorithm needs time to
    rate: float = 0  # numtorch's, in `rate_unit` a second
    rate_unit: str = ""
    share: float = 0  # the rate over the machine's

    def ratio(self, peer: str = "PyTorch") -> float:
        return self.figures["numtorch"] / self.figures[peer]

    @property
    def is_compiled(self) -> bool:
        return "torch.compile" in self.figures

    @property
    def is_distributed(self) -> bool:
        return self.family == "Distributed"

    @property
    def fastest_peer(self) -> str:
        return min(self.figures.keys() - {"numtorch"}, key=self.figures.__getitem__)

    def shown(self, library: str) -> str:
        figure = self.figures[library]
        if self.unit == "B":
            return f"{figure / 2**20:.0f} MiB"
        scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (0, "us")) if figure >= pair[0])
        return f"{figure / (scale or 1e-6):.3g} {unit}"

    def cells(self) -> list[str]:
        peer = self.fastest_peer
        rate = f"{self.rate / 1e9:.0f} G{self.rate_unit}/s" if self.rate else ""
        return [
            self.name,
            self.shown("numtorch"),
            f"{self.ratio():.2f}",
            peer if peer == "PyTorch" else f"{peer} {self.ratio(peer):.2f}",
            rate + (f", {self.share:.0%}" if self.share else ""),
        ]


HEADINGS = ["Case", "numtorch", "Over PyTorch", "Fastest peer", "Rate, share"]


def table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *lines))


def scores(rows: Sequence[Row]) -> dict[str, tuple[int, float, float]]:
    """For each set that has rows: their number, the geometric mean and the worst of their ratios."""
    found = {name: [row.ratio(limits.peer) for row in rows if name in row.sets] for name, limits in SETS.items()}
    return {name: (len(each), statistics.geometric_mean(each), max(each)) for name, each in found.items() if each}


def score_table(rows: Sequence[Row]) -> str:
    lines = (
        [name, SETS[name].peer, str(count), f"{mean:.2f}", f"{worst:.2f}"]
        for name, (count, mean, worst) in scores(rows).items()
    )
    return table(["Set", "Over", "Cases", "Geometric mean", "Worst"], lines)


def compared(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if "PyTorch" in row.figures and not (row.is_compiled or row.is_distributed)]


def distributed_table(rows: Sequence[Row]) -> str:
    lines = (
        [row.name, row.shown("numtorch"), peer, row.shown(peer), f"{row.ratio(peer):.2f}"]
        for row in rows
        if row.is_distributed
        for peer in row.figures
        if peer != "numtorch"
    )
    return table(["Case", "numtorch", "Beside", "Its figure", "Ratio"], lines)


def compiled_table(rows: Sequence[Row]) -> str:
    peers = "torch.compile", "numtorch eager", "PyTorch"
    lines = (
        [row.name, row.shown("numtorch"), *(f"{row.ratio(peer):.2f}" if peer in row.figures else "" for peer in peers)]
        for row in rows
        if row.is_compiled
    )
    return table(["Case", "numtorch.compile", "Over torch.compile", "Over numtorch eager", "Over PyTorch eager"], lines)


def inference_table(rows: Sequence[Row]) -> str:
    lines = (
        [row.name, row.shown("numtorch"), peer, row.shown(peer), f"{row.ratio(peer):.2f}"]
        for row in rows
        if ENGINE in row.figures
        for peer in [min(row.figures.keys() - {"numtorch", ENGINE}, key=row.figures.__getitem__)]
    )
    return table(["Work", "numtorch", "Fastest engine", "Its time", "Ratio"], lines)


def scaling_table(rows: Sequence[Row]) -> str:
    lines = (
        [row.name, *(f"{row.figures[each]:.1f}" for each in ("time", "needed", "memory"))]
        for row in rows
        if row.unit == "times"
    )
    return table(["Case, and what grows tenfold", "Time", "The algorithm's", "Memory"], lines)


def save(rows: Sequence[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([row._asdict() for row in rows], indent=1))


def load(path: Path) -> list[Row]:
    return [Row(**fields) for fields in json.loads(path.read_text())]
