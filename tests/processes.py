"""Run a snippet in a new interpreter."""

import functools
import os
import subprocess
import sys
import textwrap


def start_python(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    """Its output and its error output. It must succeed."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output.strip(), errors


def run_python(source, **environment):
    return finish(start_python(source, **environment))[0]


@functools.cache
def has_gpu():
    """Asked of another process, because the stand-in cannot follow a real driver into this one."""
    return run_python("import numtorch; print(numtorch.cuda.is_available())") == "True"
