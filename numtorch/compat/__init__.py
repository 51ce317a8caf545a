"""Lets programs that were written for PyTorch find numtorch under its name."""
