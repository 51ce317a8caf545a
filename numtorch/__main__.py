"""`python -m numtorch`."""

from numtorch.cli import main

if __name__ == "__main__":
    main()
