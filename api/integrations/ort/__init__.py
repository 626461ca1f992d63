"""The drop-in for onnxruntime. It is imported before a first result, so what is slow to import is imported late."""
