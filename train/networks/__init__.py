"""The networks, without training logic. The names of their submodules are the stored names of the weights."""
