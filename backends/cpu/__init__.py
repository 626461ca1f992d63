"""The CPU back end. Only its worker processes import Numba."""
