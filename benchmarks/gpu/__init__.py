"""The checks and timings that need a GPU, in four steps. docs/gpu.md describes them."""
