"""What `import torch` finds under `numtorch run`. It puts numtorch in its own place."""

from numtorch.compat import alias

alias.install()
