"""Tensors, and the machinery between an op and its kernel. No op is defined here."""
