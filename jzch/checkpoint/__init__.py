"""Checkpoints that open on another mesh, placement or capacity. Orbax is the storage."""

from jzch.checkpoint._restore import restore
from jzch.checkpoint._save import save

__all__ = ["restore", "save"]
