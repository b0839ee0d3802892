"""Exchanges tables with other systems."""

from jzch import _pickling
from jzch.interop._from_arrow import from_arrow
from jzch.interop._to_arrow import to_arrow
from jzch.interop._torchrec import from_torchrec

__all__ = ["from_arrow", "from_torchrec", "to_arrow"]

_pickling.publish(__name__)
