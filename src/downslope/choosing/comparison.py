"""What `downslope.compare` returns."""

from downslope.tools.compare.comparison import Comparison

__all__ = ["Comparison"]
