"""The CPU's tuned kernels, each registered for an op that also has a default kernel."""
