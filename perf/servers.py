"""Programs that time cases on request, each library in a process of its own."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from clients import environment

PROGRAMS = Path(__file__).with_name("programs")
COMMANDS = {
    "numtorch": environment.COMMANDS["numtorch"],
    "PyTorch": ([sys.executable], os.environ | {"PYTHONPATH": environment.PACKAGES}),
}


def cases_of(program):
    return subprocess.check_output([*COMMANDS["numtorch"][0], PROGRAMS / program, "--list"], text=True).splitlines()


@contextlib.contextmanager
def serving(program, commands, threads):
    """Gives `ask(library, case)`, which gives the seconds of a call, and the size of its first result."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(
                    [*command, PROGRAMS / program], env=variables | {"OMP_NUM_THREADS": str(threads)}, **pipes
                )
            )
            for name, (command, variables) in commands.items()
        }

        def ask(library, case):
            time.sleep(0.1)  # until the others' threads stop spinning
            print(case, file=processes[library].stdin, flush=True)
            return json.loads(processes[library].stdout.readline())

        yield ask


def medians(ask, cases, tolerance=None):
    """Of three turns, for each library's case. With a tolerance, PyTorch's result must be of the size of ours."""
    turns = [{library: ask(library, case) for library, case in cases.items()} for _ in range(3)]
    if tolerance is not None:
        ours, theirs = (turns[0][library][1] for library in ("numtorch", "PyTorch"))
        assert abs(ours - theirs) <= tolerance * theirs
    return {library: statistics.median(turn[library][0] for turn in turns) for library in cases}
