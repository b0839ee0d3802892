"""Chooses the cases of a test that the quick suite runs."""

import pytest


def slow_except(quick, values):
    """The values of one parameter, with all but `quick` marked slow."""
    assert all(each in values for each in quick)
    return [
        each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in values
    ]
