"""The `numtorch` command. A subcommand's module is imported only when it is chosen, so that `run` starts quickly."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence


def _names(text: str) -> list[str]:
    return text.split(",")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="numtorch", description="Run PyTorch programs on kernels compiled by Numba.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, usage=usage)
        subparser.set_defaults(error=subparser.error)
        return subparser

    run = command(
        "run",
        "run a program with `import torch` resolved to numtorch",
        usage="numtorch run SCRIPT [ARG ...]\n       numtorch run -m MODULE [ARG ...]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")

    warmup = command("warmup", "compile the common kernels ahead of time, on all cores")
    for flag, meaning in (("--dtypes", "dtypes (default: float32)"), ("--ops", "groups of ops (default: all)")):
        warmup.add_argument(flag, nargs="+", type=_names, metavar="NAME", help=f"{meaning}; spaces or commas between")
    warmup.add_argument("--device", default="cpu", help="the device to compile for (default: cpu)")
    warmup.add_argument("--arch", help="with --device cuda, a GPU architecture such as sm_90 (default: this GPU's)")

    cache = command("cache", "show the kernel cache, or clear it")
    cache.add_argument("action", nargs="?", choices=["clear"], help="delete every compiled kernel")

    command("info", "show versions, the processor and the number of threads")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    importlib.import_module(f"numtorch.cli.{arguments.command}").main(arguments)
