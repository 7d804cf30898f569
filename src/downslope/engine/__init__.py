"""Runs a step: binds tensors to kernels, measures and clips gradients, and launches."""
