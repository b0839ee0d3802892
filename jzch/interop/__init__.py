"""Imports tables that other systems trained."""

from jzch import _pickling
from jzch.interop._torchrec import from_torchrec

__all__ = ["from_torchrec"]

_pickling.publish(__name__)
