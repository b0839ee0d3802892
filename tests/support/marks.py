"""Chooses the cases of a test that the quick suite runs."""

import pytest


def slow_except(quick, values, mark=pytest.mark.slow):
    """The values of one parameter, with all but `quick` marked slow."""
    assert all(each in values for each in quick)
    return [each if each in quick else pytest.param(each, marks=mark) for each in values]
