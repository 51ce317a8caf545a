"""Freezing: compiling a graph for the weights that it has now."""
