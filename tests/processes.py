"""Run a snippet in a new interpreter."""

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
