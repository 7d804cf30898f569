"""The CPU back end: one threaded, vectorised launch for all tensors."""
