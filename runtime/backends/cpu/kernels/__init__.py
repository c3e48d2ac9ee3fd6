"""The kernels of the CPU core: Python that Numba compiles ahead of time."""
