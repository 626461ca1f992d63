"""Ways to see into a model: the profiler, the scope and its viewer, `check`, the probe and the tuner."""
