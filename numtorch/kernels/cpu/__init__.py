"""Loop templates, tuned kernels and the thread pool for the CPU."""
