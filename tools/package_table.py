"""Write the table of packages in docs/ecosystem.md, from what `make test-clients` runs."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, CLIENTS = ROOT / "docs" / "ecosystem.md", ROOT / "tests" / "clients"
PACKAGES = tomllib.loads((CLIENTS / "packages.toml").read_text())
STATES = "works", "partly works", "does not work"


def page() -> str:
    releases, rows = dict(re.findall(r"^(\S+)==(\S+)", (CLIENTS / "requirements.txt").read_text(), re.MULTILINE)), []
    for name, entry in PACKAGES.items():
        state = STATES[("lacks" in entry) + ("cases" not in entry)]
        rows.append((name, releases[name], state, entry.get("runs", ""), "; ".join(entry.get("lacks", {}).values())))
    rows.sort(key=lambda row: STATES.index(row[2]))
    head = ("Package", "Release", "State", "Agrees with PyTorch", "Raises"), ("---",) * 5
    table = "".join(f"| {' | '.join(row)} |\n" for row in (*head, *rows))
    return re.sub(r"(?s)(?<=<!-- packages -->\n).*(?=<!-- /packages -->)", lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
