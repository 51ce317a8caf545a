"""Loop templates, fused kernels, the driver and cuBLAS for NVIDIA GPUs. Imported when a GPU is first asked for."""
