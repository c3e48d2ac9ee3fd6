"""Transformations from ONNX to ONNX."""
