"""Where PyTorch keeps the parts of `library`."""
