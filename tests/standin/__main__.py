"""`python -m standin ARGUMENTS` is the `numtorch` command on the stand-in."""

import standin
from numtorch.cli import main

standin.install()
main()
