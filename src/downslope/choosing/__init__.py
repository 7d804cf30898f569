"""The public paths of what `compare` and `range_test` return. The code is in `tools.compare`."""
