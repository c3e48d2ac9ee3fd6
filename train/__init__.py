"""The PyTorch side of rfmatch: the networks, their training, and the reference implementation of each stage."""
