"""Brings in tables that other systems trained."""

from jzch.interop._torchrec import from_torchrec

__all__ = ["from_torchrec"]
