"""The `numtorch` command. A subcommand's module is imported only when it is chosen, so that `run` starts quickly."""

from __future__ import annotations

import argparse
import importlib
import itertools
import sys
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
        usage="numtorch run [OPTION ...] {SCRIPT | -m MODULE | -c CODE} [ARG ...]",
    )
    kinds = run.add_mutually_exclusive_group()
    for flag, what in ("-m", "a module"), ("-c", "a string of code"):
        kinds.add_argument(
            flag, dest="kind", action="store_const", const=flag, help=f"run {what}, as `python {flag}` does"
        )
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, module or code, then its own arguments")
    job = run.add_argument_group("a job of several processes", "These are torchrun's flags. Any of them starts one.")
    for name, (kind, meaning) in JOB_FLAGS.items():
        options: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": "VALUE"}
        for flag, shown in ({name: argparse.SUPPRESS} | {name.replace("_", "-"): meaning}).items():
            job.add_argument(f"--{flag}", dest=name, default=None, help=shown, **options)

    check = command("check", "list the names of PyTorch that some code uses and numtorch lacks, without running it")
    check.add_argument("target", metavar="TARGET", help="a script, a notebook, a folder, or an installed package")

    warmup = command("warmup", "compile the common kernels ahead of time, or those that one program needs")
    for flag, meaning in (("--dtypes", "dtypes (default: float32)"), ("--ops", "groups of ops (default: all)")):
        warmup.add_argument(flag, nargs="+", type=_names, metavar="NAME", help=f"{meaning}; spaces or commas between")
    warmup.add_argument("--device", default="cpu", help="the device to compile for (default: cpu)")
    warmup.add_argument("--arch", help="with --device cuda, a GPU architecture such as sm_90 (default: this GPU's)")
    warmup.add_argument(
        "--cpu", metavar="NAME", help="a processor to compile for, such as x86-64-v3 or znver4 (default: this one)"
    )
    warmup.add_argument(
        "--script",
        nargs=argparse.REMAINDER,
        help="a program and its arguments, to run as `numtorch run` does; --cpu is its own only after --",
    )

    cache = command("cache", "show the kernel cache, or clear it")
    cache.add_argument("action", nargs="?", choices=["clear"], help="delete every compiled kernel")

    command("info", "show versions, the processor and the number of threads")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """What follows `warmup --script` is the program's. But a `--cpu` there is surely meant for warmup."""
    if words[:1] != ["warmup"]:
        return _parser().parse_args(words)
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--script=") else [word])]
    if "--script" not in words:
        return _parser().parse_args(words)
    start = words.index("--script")
    end = words.index("--", start) if "--" in words[start:] else len(words)
    own, program, rest = words[:start], [], iter(words[start + 1 : end])
    for word in rest:
        if word.partition("=")[0] == "--cpu":
            own += [word] if "=" in word else [word, *itertools.islice(rest, 1)]
        else:
            program.append(word)
    arguments = _parser().parse_args(own)
    arguments.script = program + words[end + 1 :]
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    importlib.import_module(f"numtorch.cli.{arguments.command}").main(arguments)
