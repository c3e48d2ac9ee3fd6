"""Network runners: TensorRT, and the CUDA provider of ONNX Runtime."""
