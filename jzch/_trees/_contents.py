"""Reads the tables of a model by name, and puts changed ones back."""

from collections.abc import Mapping
from typing import Any

import jax

from jzch._storage._readable import Readable, check_readable
from jzch._storage._spec import selected_indices
from jzch._storage._table import Table
from jzch._trees._names import dotted, name_of, table_path
from jzch._trees._nodes import as_readable, carries_spec, is_table, nnx_of, state_of, with_table


class Expanded:
    """A pytree with each of its NNX objects replaced by that object's state, as `tree`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._outer: Any
        # A Spec may change, so it must not be part of the structure.
        self._parts, self._outer = jax.tree.flatten(
            given, is_leaf=lambda node: bool(nnx_of(node)) or carries_spec(node)
        )
        self.tree = self._outer.unflatten(map(state_of, self._parts))

    def updated(self, tree: Any) -> Any:
        """Returns the given pytree with the values of `tree`. Its NNX objects change in place."""
        if _same_leaves(tree, self.tree):
            return self._given
        parts = self._outer.flatten_up_to(tree)
        before = self._outer.flatten_up_to(self.tree)
        for i, part in enumerate(self._parts):
            if nnx := nnx_of(part):
                if not _same_leaves(parts[i], before[i]):
                    nnx.update(part, parts[i])
                parts[i] = part
        return self._outer.unflatten(parts)


def _same_leaves(a: Any, b: Any) -> bool:
    flat: Any = jax.tree.flatten(a), jax.tree.flatten(b)
    (ours, structure), (theirs, other) = flat
    return structure == other and all(x is y for x, y in zip(ours, theirs, strict=True))


class Contents(Expanded):
    """The tables of a table, a collection, a model or any pytree of those.

    Attributes:
        stacks: Each plain table or stack, by a number that stands for its place in the tree.
        paths: The dotted path of each stack. It is empty if the tree is itself a table.
        names: The stack and the index of each table, by the name that `jzch.stats` gives it.
    """

    def __init__(self, given: Any, caller: str) -> None:
        super().__init__(given)
        self._caller = caller
        self._inner: Any
        pairs, self._inner = jax.tree.flatten_with_path(self.tree, is_leaf=is_table)
        self._nodes = [node for _, node in pairs]
        self.stacks: dict[int, Readable] = {
            at: as_readable(node, caller) for at, node in enumerate(self._nodes) if is_table(node)
        }
        if not self.stacks:
            check_readable(given, caller)  # This raises, and says where a module keeps its table.
        self.paths = {at: name_of(pairs[at][0]) if pairs[at][0] else "" for at in self.stacks}
        self.names: dict[str, tuple[int, int]] = {}
        for at, stack in self.stacks.items():
            for index in selected_indices(stack._spec):
                name = table_path(name_of(pairs[at][0]), stack._spec.names[index])
                if self.names.setdefault(name, (at, index)) != (at, index):
                    raise ValueError(f"Two tables have the name {name!r}. Rename a key.")

    def by_name(self, argument: str, value: Any) -> dict[str, Any]:
        """Returns an argument's value for each table that it covers, by the table's full name.

        A dict covers the tables that it names, each by its full name or by consecutive parts of
        that name that no other table has. Any other value covers every table.
        """
        if not isinstance(value, Mapping):
            return dict.fromkeys(self.names, value)
        values = {}
        for key, own in value.items():
            found = [key] if key in self.names else self._named_like(key)
            if len(found) != 1:
                raise ValueError(
                    f"{self._caller}: {key!r} in `{argument}` must name one table, but names "
                    f"{found or 'none'}. The tables are {sorted(self.names)}."
                )
            if found[0] in values:
                raise ValueError(f"{self._caller}: `{argument}` names {found[0]!r} twice.")
            values[found[0]] = own
        return values

    def _named_like(self, key: object) -> list[str]:
        return sorted(name for name in self.names if dotted(key) in dotted(name))

    def with_stacks(self, stacks: Mapping[int, Table]) -> Any:
        """Returns `tree` with these stacks in it. Nothing changes until `updated` is called."""
        pairs = enumerate(self._nodes)
        return self._inner.unflatten(
            with_table(node, stacks[at]) if at in stacks else node for at, node in pairs
        )
