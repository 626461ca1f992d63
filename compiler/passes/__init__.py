"""The graph passes. Each takes a graph, and gives one with the same results."""
