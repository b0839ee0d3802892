"""Finds the copies of tables in a compiled step.

It reads the program's text, because only XLA's result says whether a table is copied, and
`Compiled.memory_analysis()` gives only totals. Totals cannot tell a copy of a table from a batch's
own temporaries, which may be larger, and they do not name the array, the instruction or the cause.
"""

from jzch._in_place._report import InPlaceReport, TableCopy, check_in_place

__all__ = ["InPlaceReport", "TableCopy", "check_in_place"]
