"""Ops that make a tensor from sizes and numbers."""
