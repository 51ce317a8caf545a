"""Averaging the parameters of ranks that step on their own."""
