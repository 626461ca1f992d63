"""The NumPy front end: traces plain NumPy code through `__array_ufunc__` and `__array_function__`."""
