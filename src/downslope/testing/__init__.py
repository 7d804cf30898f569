"""The tests that every algorithm must pass, for pytest. Install `downslope[testing]` for them."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{it}" for it in ("contract", "gradients", "problem", "storage", "transforms"))
)

from downslope.testing.contract import Contract  # noqa: E402

__all__ = ["Contract"]
