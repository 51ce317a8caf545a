"""The `numtorch` command. A subcommand's module is imported only when it is chosen, so that `run` starts quickly."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence
from typing import Any

JOB_FLAGS = {
    "nproc_per_node": (str, "processes here: a number, or one for each 'gpu' or 'cpu', or 'auto' (default: 1)"),
    "nnodes": (str, "machines, each of which runs this command (default: 1)"),
    "node_rank": (int, "this machine's number; node 0 must be the one with the master address"),
    "master_addr": (str, "the one address on which node 0 listens (default: 127.0.0.1)"),
    "master_port": (int, "its port (default: a free one for one machine, else 29500)"),
    "standalone": (bool, "one machine, on loopback and a free port"),
    "rdzv_endpoint": (str, "HOST[:PORT], in the place of the master address and port"),
    "rdzv_backend": (str, "'static', or 'c10d' to number the machines as they come"),
    "rdzv_id": (str, "a name for the job"),
    "rdzv_conf": (str, "timeout=SECONDS, for the machines to come (default: 600)"),
    "max_restarts": (int, "times to start all processes again after a failure (default: 0)"),
}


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
        usage="numtorch run [OPTION ...] SCRIPT [ARG ...]\n       numtorch run [OPTION ...] -m MODULE [ARG ...]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")
    job = run.add_argument_group("a job of several processes", "These are torchrun's flags. Any of them starts one.")
    for name, (kind, meaning) in JOB_FLAGS.items():
        options: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": "VALUE"}
        for flag, shown in ({name: argparse.SUPPRESS} | {name.replace("_", "-"): meaning}).items():
            job.add_argument(f"--{flag}", dest=name, default=None, help=shown, **options)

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
