"""Tables larger than device memory: the table is a cache, and a store holds the other ids."""

from jzch import _pickling
from jzch.tiers._disk_store import DiskStore
from jzch.tiers._host_store import HostStore
from jzch.tiers._tier import Tier

__all__ = ["DiskStore", "HostStore", "Tier"]

_pickling.publish(__name__)
