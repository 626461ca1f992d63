"""From a graph to groups of nodes, and from each group to a Kernel."""
