"""The function transforms, which `numtorch.func` exports. The levels that they enter are in `core` and `autograd`."""
