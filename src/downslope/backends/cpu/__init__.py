"""The Numba back end: one threaded, vectorised launch for all tensors."""
