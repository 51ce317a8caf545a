"""PyTorch's `.pt2` files. docs/export.md describes the format."""
