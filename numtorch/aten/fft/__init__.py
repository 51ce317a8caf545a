"""Fourier transforms. NumPy computes them on the host."""
