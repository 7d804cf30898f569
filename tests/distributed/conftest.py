"""Ranks are slow to start, so all tests share them."""

import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def three_ranks(tmp_path_factory):
    with Ranks(3, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(params=["two_ranks", "three_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)
