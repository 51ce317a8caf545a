"""Run the examples on a page of the manual, and check what the page says that they print.

- The blocks marked `python` run in order, in one namespace.
- A comment at the end of a line that starts with `print(` is what that line prints.
- A block marked `text` straight after one is all that it prints.
- A block marked `py` quotes the source, and is not run.

This needs only the standard library, so any interpreter that has numtorch can run a page.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def run_page(page, folder, command=(sys.executable, "-m", "numtorch", "run"), environment=None):
    """What the page prints, when `command` runs it as a script in `folder`. It must succeed."""
    # A copy, because on the path the folders of tests/ would pass for packages, such as `kernels`.
    shutil.copy(__file__, folder)
    script = Path(folder, "page.py")
    script.write_text(f"import manual\nmanual.execute({str(Path(page).resolve())!r}, globals())\n", encoding="utf-8")
    arguments = [*map(str, command), str(script)]
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def claims_in(source):
    """The comment of each `print` line that has one, by its number."""
    return {
        token.start[0]: token.string.removeprefix("#")
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.COMMENT and token.line.lstrip().startswith("print(")
    }


def execute(page, namespace):
    text, printed = Path(page).read_text(encoding="utf-8"), {}

    def recording_print(*values, **options):
        print(*values, **options | {"file": printed.setdefault(sys._getframe(1).f_lineno, io.StringIO())})
        print(*values, **options)

    namespace["print"] = recording_print
    for example in EXAMPLE.finditer(text):
        first_line = text.count("\n", 0, example.start(1))
        source, output = "\n" * first_line + example[1], io.StringIO()  # so tracebacks give the page's own lines
        try:
            with contextlib.redirect_stdout(output):
                exec(compile(source, page, "exec"), namespace)
        finally:
            print(output.getvalue(), end="")
        for line, claim in claims_in(source).items():
            actual = printed[line].getvalue() if line in printed else "nothing: it did not run"
            assert actual.split() == claim.split(), f"{page}:{line} printed {actual}"
        if example[2] is not None:
            assert output.getvalue().strip() == example[2].strip(), f"{page}:{first_line} printed something else"
