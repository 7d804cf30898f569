"""Runs the contract over every built-in algorithm."""

import pytest

from downslope.testing import Contract

from support.helpers import KERNEL_TYPES


class TestBuiltIn(Contract):
    @pytest.fixture(params=KERNEL_TYPES)
    def name(self, request):
        return request.param
