"""Saving and restoring optimizers."""
