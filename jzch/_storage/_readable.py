"""Functions for any table that a lookup can read, live or frozen."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from jzch._base._contract import ARRAYS, READ_ARRAYS, FrozenArrays, TableArrays, for_reading
from jzch._storage._frozen import FrozenSpec, FrozenTable, frozen_arrays, frozen_fault
from jzch._storage._spec import Spec
from jzch._storage._table import (
    Table,
    arrays_of,
    check_table,
    out_of_box,
    refuse_mutable,
    with_arrays,
)

Readable: TypeAlias = Table | FrozenTable
AnySpec: TypeAlias = Spec | FrozenSpec


def check_readable(table: object, caller: str) -> Readable:
    """Checks a table as `check_table` does, but also accepts a frozen one."""
    table = out_of_box(table)
    if not isinstance(table, FrozenTable):
        return check_table(table, caller)
    refuse_mutable(table.records)
    if fault := frozen_fault(table):
        raise TypeError(
            f"{caller} got a damaged frozen table: {fault}. Keep it out of whatever casts, stacks "
            "or slices a whole tree, and give a shard_map all of it."
        )
    return table


def storage_of(table: Readable) -> TableArrays | FrozenArrays:
    return arrays_of(table) if isinstance(table, Table) else frozen_arrays(table)


def operands_of(table: Readable) -> list[Any]:
    """Returns those of the table's arrays that a read takes as operands."""
    return for_reading(storage_of(table))


def array_count(spec: AnySpec) -> int:
    """Returns how many arrays `operands_of` gives for a table with this spec."""
    return len(READ_ARRAYS if isinstance(spec, Spec) else FrozenArrays._fields)


def from_operands(spec: AnySpec, operands: Sequence[Any]) -> Readable:
    """Undoes `operands_of`, with None for the arrays that a read does not take."""
    if isinstance(spec, Spec):
        given = dict(zip(READ_ARRAYS, operands, strict=True))
        operands = [given.get(name) for name in ARRAYS]
    return assembled(spec, operands)


def take_tables(specs: Iterable[AnySpec], operands: Iterator[Any]) -> list[Readable]:
    """Takes each table's arrays off the front of `operands`."""
    return [from_operands(spec, [*islice(operands, array_count(spec))]) for spec in specs]


def assembled(spec: AnySpec, arrays: Sequence[Any]) -> Readable:
    if isinstance(spec, Spec):
        return with_arrays(spec, TableArrays._make(arrays))
    return FrozenTable(**FrozenArrays._make(arrays)._asdict(), _spec=spec)


def selecting(table: Readable, table_index: int | None) -> Readable:
    """Returns a table with the same arrays that stands for `table_index` of their stack."""
    spec: Any = table._spec.select(table_index)
    return dataclasses.replace(table, _spec=spec)
