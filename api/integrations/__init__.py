"""The interfaces that other libraries call: PyTorch's, ONNX's, onnxruntime's and Ray's."""
