"""The CUDA driver API: devices, memory, streams, graphs, and the compilation and launch of kernels."""
