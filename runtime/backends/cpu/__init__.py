"""The CPU backend: compiled kernels, with ONNX Runtime for the networks that they do not run."""
