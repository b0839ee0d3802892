"""What a lookup takes: a live table, or a frozen one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

from jzch._base._contract import ARRAYS, FrozenArrays, TableArrays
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
    """As `check_table`."""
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


def array_count(spec: AnySpec) -> int:
    return len(ARRAYS if isinstance(spec, Spec) else FrozenArrays._fields)


def assembled(spec: AnySpec, arrays: Sequence[Any]) -> Readable:
    if isinstance(spec, Spec):
        return with_arrays(spec, TableArrays._make(arrays))
    return FrozenTable(**FrozenArrays._make(arrays)._asdict(), _spec=spec)


def selecting(table: Readable, member: int | None) -> Readable:
    """The same arrays, as one table of their stack."""
    spec: Any = table._spec.select(member)
    return dataclasses.replace(table, _spec=spec)
