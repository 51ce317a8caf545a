"""The operators behind the layers of `nn`."""
