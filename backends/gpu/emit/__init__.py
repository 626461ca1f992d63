"""Prints kernels as Triton source."""
