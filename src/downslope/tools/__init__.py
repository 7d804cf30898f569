"""The command line, comparisons and the reference page."""
