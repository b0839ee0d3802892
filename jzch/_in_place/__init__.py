"""Finds the copies of tables in a compiled step."""

from jzch._in_place._report import InPlaceReport, TableCopy, check_in_place

__all__ = ["InPlaceReport", "TableCopy", "check_in_place"]
