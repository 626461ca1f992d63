"""Prints kernels as Numba source over the tile library. No text from a model is ever part of it."""
