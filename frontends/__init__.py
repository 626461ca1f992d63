"""Ways to make a Graph: by hand, from an ONNX file, or by tracing NumPy code."""
