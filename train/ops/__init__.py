"""The reference implementation, in PyTorch, of every stage outside the networks."""
