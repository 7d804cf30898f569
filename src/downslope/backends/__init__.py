"""The back ends that run a program. Nothing here knows about optimizers."""
