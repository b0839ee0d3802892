"""Saves checkpoints with Orbax, and restores them into a changed model, mesh or capacity."""

from jzch import _pickling
from jzch.checkpoint._contents import TableInfo, describe
from jzch.checkpoint._handler import RestoreArgs, SaveArgs
from jzch.checkpoint._restore import restore
from jzch.checkpoint._save import save

__all__ = ["RestoreArgs", "SaveArgs", "TableInfo", "describe", "restore", "save"]

_pickling.publish(__name__)
