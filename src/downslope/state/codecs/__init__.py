"""How values are encoded in memory. A codec's code becomes part of each kernel."""
