"""Reads the files and checkpoints of other libraries."""
