"""Ahead-of-time autograd: from a captured graph to the steps of its forward and backward passes, and their runtime."""
