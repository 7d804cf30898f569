"""What `downslope.range_test` returns."""

from downslope.tools.compare.range_test import RangeTest

__all__ = ["RangeTest"]
