"""Chooses the cases of a test that the quick suite runs."""

import pytest


def slow_except(quick, values, mark=pytest.mark.slow):
    """The values of one parameter, with all but `quick` marked slow."""
    assert all(each in values for each in quick)
    return [each if each in quick else pytest.param(each, marks=mark) for each in values]


# For the fixture `backend`. `make emulate` runs the first on the CUDA kernels.
each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("native", marks=pytest.mark.kernels),
        pytest.param("jax", marks=pytest.mark.slow),
    ],
    indirect=True,
)
