"""Loads a recipe from a file with given content."""

import pytest

import downslope as ds


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="yaml"):
        path = tmp_path / f"recipe.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ds.Recipe.load(path)

    return load
