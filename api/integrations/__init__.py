"""The interfaces that other libraries call: PyTorch's, ONNX's and Ray's."""
