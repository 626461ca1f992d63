"""PyTorch programs, traced down to ATen ops, as Graphs."""
