"""Resizes the tables that are nearly full."""

import bisect
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jzch._base import _checks, _hosts
from jzch._base._format import LINK_WORDS, AdmissionKind, Head
from jzch._ops import _resize
from jzch._storage import _create, _heads
from jzch._storage._cache_mark import is_mark
from jzch._storage._spec import Spec
from jzch._storage._table import Table
from jzch._trees._training import Training

_CALLER = "jzch.grow"
_LEAST_FACTOR = 1.125  # The rest of a budget is used only if it adds this much to a table.


class _Full(NamedTuple):
    """A table that should grow: its stack and index there, its ids, and its two capacities."""

    name: str
    at: int
    table_index: int
    size: int
    capacity: int
    wanted: int


def grow(
    tree: Any,
    opt_state: Any = None,
    *,
    at: float | Mapping[str, float] = 0.8,
    factor: float = 2,
    room: int = 0,
    budget: int | None = None,
) -> tuple[Any, Any]:
    """Resizes the tables that are nearly full, with `jzch.resize`.

    If none is, it only reads the tables' sizes from the devices, and returns its arguments. So you
    can call it between steps as often as you can afford to wait for a step. Call it outside `jit`,
    and in every process. A step compiles again after a table has grown. Frozen and tiered tables
    are left as they are.

    A table with `admit.after(n)` also grows while its sketch is too small for the batches, because
    it would then never fill. Rows that a TTL has expired count as ids until they are pruned.

    Args:
        tree, opt_state: As `table` and `opt_state` in `jzch.resize`. NNX objects change in place.
        at: A table grows once its ids are this share of its capacity. A dict by name, as for
            `jzch.resize`, lets only those tables grow.
        factor: The capacity is multiplied by this, as often as it takes to get below `at`.
        room: A table also grows until its capacity has room for this many more ids. To lose no id,
            pass the most new ids that a table can get before the next call.
        budget: The most bytes that all the live tables and their optimizer state may take, summed
            over their shards. The fullest tables grow first. A table grows by less than `factor` if
            only that fits, and one that cannot grow is named on the `jzch` logger. While a stack
            is being resized, its old arrays take memory too, which is not counted.

    Returns:
        (tree, opt_state), even if `opt_state` is None.

    Examples:
        >>> table = jzch.insert(jzch.Table.create(100, 2), jzch.ids(range(90)), np.ones((90, 2)))
        >>> table, opt_state = jzch.grow(table, jzch.optim.adagrad(0.5).init(table))
        >>> table.capacity, jzch.stats(table).size
        (200, 90)
        >>> jzch.grow(table, opt_state)[0] is table
        True
    """
    factor = _checks.real("factor", factor, low=1.001)
    room = _checks.integer("room", room, 0, 2**44)
    budget = None if budget is None else _checks.integer("budget", budget, 0, 2**63)
    training = Training(tree, opt_state, _CALLER)
    contents = training.contents
    shares = {name: _share(value) for name, value in contents.by_name("at", at).items()}
    stacks = _growable(training, shares, by_name=isinstance(at, Mapping))
    heads = _heads_of(stacks)
    full = []
    for name, share in shares.items():
        stack, index = contents.names[name]
        if stack in heads:
            spec, own = stacks[stack]._spec, heads[stack][index]
            size = int(_heads.sizes(own).sum())
            least = max(size + room, _capacity_to_admit(spec, own))
            capacity = wanted = spec.tables[index].capacity
            while size / wanted >= share or wanted < least:
                wanted = math.ceil(wanted * factor)
            if wanted > capacity:
                full.append(_Full(name, stack, index, size, capacity, wanted))
    if not full:
        return tree, opt_state
    full.sort(key=lambda table: (-table.size / table.capacity, table.name))
    plan = _Plan(training, {at: [*map(_heads.sizes, own)] for at, own in heads.items()})
    chosen = {table: table.wanted for table in full}
    if budget is not None and plan.bytes(chosen) > budget:
        chosen = _within(budget, plan, full, min(factor, _LEAST_FACTOR))
    return _resize.resized(training, plan.specs(chosen)) if chosen else (tree, opt_state)


def _share(value: Any) -> float:
    if not 0 < (share := _checks.real("at", value)) <= 1:
        raise ValueError(f"at must be above 0 and at most 1, but is {value}.")
    return share


def _capacity_to_admit(spec: Spec, heads: _heads.Words) -> float:
    """Returns the capacity whose sketch holds the ids that two average updates have turned away."""
    if spec.admission is None or spec.admission._kind != AdmissionKind.AFTER:
        return 0
    updates = max(int(heads[:, Head.VERSION].max()), 1)
    return 2 * _heads.counters(heads)["waiting"] / updates / spec.admission._memory


def _growable(training: Training, names: Mapping[str, Any], by_name: bool) -> dict[int, Table]:
    """Returns the stacks of these tables. One that cannot grow is refused if the user named it."""
    contents = training.contents
    has_live = any(isinstance(stack, Table) for stack in contents.stacks.values())
    stacks = {}
    for name in names:
        at = contents.names[name][0]
        stack = contents.stacks[at]
        if at in stacks or (has_live and not by_name and not isinstance(stack, Table)):
            continue
        table = _resize.resizable(stack, _CALLER)
        if not is_mark(table.sketch) and not table._spec.read_only:
            stacks[at] = table
        elif by_name:
            raise ValueError(f"The table {name!r} is the cache of a store, so it cannot grow.")
    return stacks


def _heads_of(stacks: Mapping[int, Table]) -> dict[int, list[_heads.Words]]:
    """Returns the heads of each table of each stack, in one transfer. Caches are left out."""

    def words(stack: Table) -> tuple[Any, Any]:
        heads = stack.heads if _hosts.is_local(stack.heads) else _hosts.to_host(stack.heads)
        if len(stack._spec.tables) == 1:
            return heads, None
        layout = stack.layout  # Every segment has the same copy, so one shard is enough.
        return heads, layout.addressable_data(0) if isinstance(layout, jax.Array) else layout

    found = {}
    fetched = jax.device_get(jax.block_until_ready({at: words(s) for at, s in stacks.items()}))
    for at, (heads, layout) in fetched.items():
        _heads.raise_recorded(heads)
        if not _heads.is_cache(heads):
            homes: Any = [slice(None)] if layout is None else _heads.homes(layout[0])
            found[at] = [heads[home] for home in homes]
    return found


class _Plan:
    """Gives the Specs, and the bytes, that some new capacities would lead to."""

    def __init__(self, training: Training, held: Mapping[int, list[_heads.Numbers]]) -> None:
        self._training, self._held = training, held
        stacks = training.contents.stacks
        self._stacks = {at: stack for at, stack in stacks.items() if isinstance(stack, Table)}

    def specs(self, capacities: Mapping[_Full, int]) -> dict[int, Spec]:
        wanted: dict[int, dict[int, int]] = {}
        for table, capacity in capacities.items():
            wanted.setdefault(table.at, {})[table.table_index] = capacity
        return {
            at: _resize.spec_for(self._stacks[at], self._held[at], own)
            for at, own in sorted(wanted.items())
        }

    def bytes(self, capacities: Mapping[_Full, int]) -> int:
        specs, total = self.specs(capacities), 0
        for at, stack in self._stacks.items():
            spec = specs.get(at, stack._spec)
            state = sum(4 * (spec.rows * words + LINK_WORDS) for words in self._state_words[at])
            total += spec.length * (
                _create.segment_bytes(spec, stack.features, stack.dtype) + state
            )
        return total

    @functools.cached_property
    def _state_words(self) -> dict[int, list[int]]:
        """For each stack, the words in a row of each of its optimizers' states."""
        words = {}
        for at, places in self._training.states_of(self._stacks).items():
            states = (self._training.states[place] for place in places)
            rows = {id(state.links): state.rows for state in states}.values()
            words[at] = [0 if each is None else each.shape[-1] for each in rows]
        return words


def _within(budget: int, plan: _Plan, full: list[_Full], least_factor: float) -> dict[_Full, int]:
    """Chooses capacities that keep to the budget: first the wanted ones, then what still fits."""
    chosen: dict[_Full, int] = {}

    def is_over(table: _Full, capacity: int) -> bool:
        return plan.bytes({**chosen, table: capacity}) > budget

    least = {table: max(math.ceil(table.capacity * least_factor), table.size) for table in full}
    # A run may stay at its budget for good, so first try only the smallest step of each stack.
    smallest = {t.at: t for t in sorted(full, key=lambda t: t.capacity - least[t])}
    stuck = {at for at, table in smallest.items() if is_over(table, least[table])}
    for table in full:
        if table.at not in stuck and not is_over(table, table.wanted):
            chosen[table] = table.wanted
    for table in (table for table in full if table not in chosen):
        if table.at in stuck or is_over(table, least[table]):
            _report(table.name, table.capacity, budget)
            continue
        # Bytes do not always rise with the capacity, but a bisection ends on one that it tried.
        more = range(least[table] + 1, table.wanted)
        fitting = bisect.bisect(more, False, key=functools.partial(is_over, table))
        chosen[table] = least[table] + fitting
    return chosen


@functools.lru_cache(maxsize=1024)  # Every later call would say the same.
def _report(name: str, capacity: int, budget: int) -> None:
    logging.getLogger("jzch").warning(
        "The table %r is nearly full at a capacity of %s, but cannot grow within the budget of %s "
        "bytes.",
        name,
        f"{capacity:,}",
        f"{budget:,}",
    )
