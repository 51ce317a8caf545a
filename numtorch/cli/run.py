"""`numtorch run`: do what `python` does with a script or a module, with the `torch` alias on.

The program runs in this process. Starting another interpreter would import numtorch twice.
"""

from __future__ import annotations

import argparse
import builtins
import importlib
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from numtorch.cli import JOB_FLAGS, precompile
from numtorch.compat import alias, extensions
from numtorch.core.frames import with_room
from numtorch.kernels.cpu import pool

# What `python -m` itself calls. runpy's public functions restore `__main__` when the code ends, which is too early for
# the threads and exit handlers that still pickle its classes.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def _set_path(first: str) -> None:
    """Replace the folder that Python put first for this command by the one that it would for the program."""
    start = 0 if sys.flags.safe_path else 1
    del sys.path[:start]
    alias.enable()
    sys.path[:0] = [first] * start


def _hide_own_frames(error: BaseException) -> None:
    """The error still ends the interpreter, so the exit status, or the death by SIGINT, is Python's own."""
    report, traceback = sys.excepthook, error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals["__name__"] in (__name__, with_room.__module__):
        traceback = traceback.tb_next
    sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(traceback), traceback)


def _read(script: str) -> bytes:
    try:
        with open(script, "rb") as file:
            return file.read()
    except OSError as error:
        print(f"numtorch run: cannot open {script!r}: {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None


def _run(target: str, kind: str | None) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    path = os.path.join(os.getcwd(), target)
    if kind == "-c":
        _set_path("")
        sys.argv[0] = "-c"
        exec(compile(target, "<string>", "exec", dont_inherit=True), vars(module))
    elif kind == "-m":
        _set_path(os.getcwd())
        sys.argv[0] = "-m"  # until the module has been found
        _run_module_as_main(target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file, with a `__main__.py` in it
        _set_path(path)
        _run_module_as_main("__main__", alter_argv=False)
    else:
        _set_path(os.path.dirname(os.path.realpath(path)))
        vars(module).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(_read(target), path, "exec", dont_inherit=True), vars(module))


def _take_place_in_job() -> None:
    """Under `mpiexec`, a script finds the variables that it expects from torchrun."""
    from numtorch.distributed import _environment

    if place := _environment.place_from_mpi():
        os.environ.update(variables := _environment.variables_of(place))
        if "OMP_NUM_THREADS" in variables:
            pool.set_num_threads(int(variables["OMP_NUM_THREADS"]))


def main(arguments: argparse.Namespace) -> None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        arguments.error("name a script, a module after -m, or code after -c")
    if any(getattr(arguments, name) is not None for name in JOB_FLAGS):
        importlib.import_module("numtorch.cli.launch").main(arguments, program)
    if "RANK" not in os.environ and os.environ.keys() & {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}:
        _take_place_in_job()
    if arguments.kind != "-m":  # a module is often a tool that computes nothing, such as pip
        precompile.start()
    sys.argv[:] = program
    try:
        with_room(_run, sys.argv[0], arguments.kind)
    except BaseException as error:
        extensions.note_refused_libraries(error)
        _hide_own_frames(error)
        raise
