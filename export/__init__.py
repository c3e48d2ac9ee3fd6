"""Export of trained models to bundles and to ONNX, and the check that they compute what PyTorch does."""
