"""The Triton back end. Triton is imported only when a kernel is first needed."""
