"""Chooses the cases of a test that run: in the quick suite, on each backend, on few devices."""

import jax
import pytest


def slow_except(quick, values, mark=pytest.mark.slow):
    """The values of one parameter, with all but `quick` marked slow."""
    assert all(each in values for each in quick)
    return [each if each in quick else pytest.param(each, marks=mark) for each in values]


def needs_devices(count):
    return pytest.mark.skipif(jax.device_count() < count, reason=f"needs {count} devices")


# Parametrizes the fixture `backend`. `make emulate` runs the native case on the CUDA kernels.
each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("native", marks=pytest.mark.kernels),
        pytest.param("jax", marks=pytest.mark.slow),
    ],
    indirect=True,
)
