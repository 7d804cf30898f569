"""Elementwise programs and the back ends that run them. Nothing here knows about optimizers."""
