"""Copies that join, repeat or pad tensors."""
